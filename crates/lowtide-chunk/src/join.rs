//! Decides how the chunks' outputs become one.

use crate::batch::{Content, Leaf};

/// Why they cannot.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum JoinError {
    /// A tensor is neither per sample nor shared by all samples.
    #[error(
        "{name} has no batch dimension, but depends on the batch: its shape is {shape:?} for \
         {rows} rows\nhelp: return one row for each sample, batch first, and compute losses and \
         other totals from the joined result; split= names the arguments that carry the batch"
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
        "{name} cannot be joined: its shape is {first:?} for some rows and {later:?} for others\n\
         help: pad it to one size, and compare samples with each other after the call; if an \
         argument is not per sample, name those that are in split="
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

/// What is known of the outputs so far.
#[derive(Debug)]
pub struct Joint {
    first: Vec<Leaf>,
    first_rows: u64,
    is_per_row: Vec<bool>,
}

impl Joint {
    /// From the output of the first chunk, which has `rows`. Those in `shared` are not per row.
    pub fn new(first: Vec<Leaf>, rows: u64, shared: &[Vec<String>]) -> Joint {
        let is_per_row = |leaf: &Leaf| leaf.has_tensor_rows(rows) && !shared.contains(&leaf.path);
        let is_per_row = first.iter().map(is_per_row).collect();
        Joint { first, first_rows: rows, is_per_row }
    }

    /// For each leaf, whether its parts are concatenated. Otherwise the first stands for all.
    pub fn is_per_row(&self) -> &[bool] {
        &self.is_per_row
    }

    pub(crate) fn shared(&self) -> Vec<Vec<String>> {
        let shared =
            self.first.iter().zip(&self.is_per_row).filter(|(_, is_per_row)| !**is_per_row);
        shared.map(|(leaf, _)| leaf.path.clone()).collect()
    }

    /// Checks the `leaves` of a later chunk of `rows`. `is_same` tells whether the leaf with an
    /// index has been equal in all chunks.
    pub fn add(
        &mut self,
        leaves: &[Leaf],
        rows: u64,
        mut is_same: impl FnMut(usize) -> bool,
    ) -> Result<(), JoinError> {
        same_paths(&self.first, leaves)?;
        for (index, leaf) in leaves.iter().enumerate() {
            let is_per_row = self.is_per_row[index] && leaf.has_tensor_rows(rows);
            match (&self.first[index].content, &leaf.content) {
                (Content::Tensor(first), Content::Tensor(later)) if is_per_row => {
                    if first[1..] != later[1..] {
                        let (first, later) = (first.clone(), later.clone());
                        return Err(JoinError::Ragged { name: leaf.name(), first, later });
                    }
                }
                (was, is) if was == is && is_same(index) => self.is_per_row[index] = false,
                _ => return Err(unshared(leaf, rows)),
            }
        }
        Ok(())
    }

    /// Notes that the output at `path` does not grow with the batch, although its first dimension
    /// may have matched every chunk's.
    pub(crate) fn share(
        &mut self,
        path: &[String],
        is_same: impl FnOnce(usize) -> bool,
    ) -> Result<(), JoinError> {
        let Some(index) = self.first.iter().position(|it| it.path == path) else { return Ok(()) };
        self.is_per_row[index] = false;
        if is_same(index) { Ok(()) } else { Err(unshared(&self.first[index], self.first_rows)) }
    }
}

pub(crate) fn same_paths(first: &[Leaf], later: &[Leaf]) -> Result<(), JoinError> {
    let shared = first.iter().zip(later).take_while(|(was, is)| was.path == is.path).count();
    later.get(shared).or(first.get(shared)).map_or(Ok(()), |it| Err(JoinError::Varies(it.name())))
}

/// For an output that is not per row, and not the same for all rows either.
pub(crate) fn unshared(leaf: &Leaf, rows: u64) -> JoinError {
    match &leaf.content {
        Content::Tensor(shape) => {
            JoinError::NoBatch { name: leaf.name(), shape: shape.clone(), rows }
        }
        _ => JoinError::Varies(leaf.name()),
    }
}
