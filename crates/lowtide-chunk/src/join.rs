//! Checks that a chunk's output can be joined to the first chunk's.

use crate::batch::{Content, Leaf};

/// Why it cannot.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum JoinError {
    /// A tensor is not per sample.
    #[error(
        "{name} has no batch dimension: its shape is {shape:?} for a chunk of {rows} rows\nhelp: \
         return one row for each sample, batch first, and compute losses and other totals from the \
         joined result"
    )]
    NoBatch {
        /// Its path.
        name: String,
        /// Its shape.
        shape: Vec<u64>,
        /// The chunk's size.
        rows: u64,
    },
    /// The rows of two chunks have different shapes.
    #[error(
        "{name} cannot be joined: its shape is {first:?} in the first chunk and {later:?} in a later \
         one\nhelp: pad it to the same size in every chunk"
    )]
    Ragged {
        /// Its path.
        name: String,
        /// In the first chunk.
        first: Vec<u64>,
        /// In this one.
        later: Vec<u64>,
    },
    /// Something that is no tensor varies.
    #[error(
        "{0} differs from chunk to chunk, and is not a tensor with a batch dimension in each\nhelp: \
         return only tensors and constants; for a Hugging Face model, pass use_cache=False"
    )]
    Varies(String),
}

/// Checks the `leaves` of the output for a chunk of `rows`. `is_same` tells whether the leaf with
/// an index, which is no tensor, equals that of the `first` chunk.
pub fn check_output(
    first: &[Leaf],
    leaves: &[Leaf],
    rows: u64,
    mut is_same: impl FnMut(usize) -> bool,
) -> Result<(), JoinError> {
    let shared = first.len().min(leaves.len());
    for (index, (first, leaf)) in first.iter().zip(leaves).enumerate() {
        let name = leaf.name();
        match (&first.content, &leaf.content) {
            _ if first.path != leaf.path => return Err(JoinError::Varies(name)),
            (_, Content::Tensor(shape)) if leaf.rows() != Some(rows) => {
                return Err(JoinError::NoBatch { name, shape: shape.clone(), rows });
            }
            (Content::Tensor(first), Content::Tensor(later))
                if first.get(1..) != later.get(1..) =>
            {
                let (first, later) = (first.clone(), later.clone());
                return Err(JoinError::Ragged { name, first, later });
            }
            (Content::Tensor(_), Content::Tensor(_)) => {}
            (was, is) if was != is || !is_same(index) => return Err(JoinError::Varies(name)),
            _ => {}
        }
    }
    first.get(shared).or(leaves.get(shared)).map_or(Ok(()), |it| Err(JoinError::Varies(it.name())))
}
