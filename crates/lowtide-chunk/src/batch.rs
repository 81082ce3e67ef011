//! Finds the arguments that carry the batch.

use std::hash::{DefaultHasher, Hash, Hasher};

/// What a leaf is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Content {
    /// A tensor of this shape.
    Tensor(Vec<u64>),
    /// A list or array of this length that is not taken apart, such as one of strings.
    Items(u64),
    /// Anything else.
    Other,
}

/// One of the things in a call's arguments or result that is not taken apart further.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leaf {
    /// The argument's name, then keys, fields and indices.
    pub path: Vec<String>,
    /// The argument's position, if it was given by position.
    pub position: Option<usize>,
    /// What it is.
    pub content: Content,
}

impl Leaf {
    pub(crate) fn name(&self) -> String {
        self.path.join(".")
    }

    pub(crate) fn rows(&self) -> Option<u64> {
        match &self.content {
            Content::Tensor(shape) => shape.first().copied(),
            Content::Items(length) => Some(*length),
            Content::Other => None,
        }
    }

    pub(crate) fn has_tensor_rows(&self, rows: u64) -> bool {
        matches!(&self.content, Content::Tensor(shape) if shape.first() == Some(&rows))
    }

    /// A selector is an argument's position, the beginning of a path, or one key along it.
    fn is_selected_by(&self, selector: &str) -> bool {
        if let Ok(position) = selector.parse::<usize>() {
            return self.position == Some(position);
        }
        let beginnings = (1..=self.path.len()).map(|length| self.path[..length].join("."));
        beginnings.chain(self.path.iter().cloned()).any(|name| name == selector)
    }
}

/// Why a call cannot be cut.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    /// Two arguments disagree on its size.
    #[error(
        "batch sizes differ: {} has {} rows, but {} has {}\nhelp: tensors are split along their \
         first dimension; if one of these is not per sample, name those that are, as in \
         split=[{:?}]", first.0, first.1, second.0, second.1, first.0
    )]
    Mismatch {
        /// A name and its rows.
        first: (String, u64),
        /// Another.
        second: (String, u64),
    },
    /// A list or array may or may not be per sample.
    #[error(
        "{name} has {rows} entries, as many as the batch has rows, but only tensors are split by \
         default\nhelp: if it has one entry for each sample, pass split={with:?}; to give every \
         chunk all of it, pass split={without:?}"
    )]
    Ambiguous {
        /// Its path.
        name: String,
        /// The batch size.
        rows: u64,
        /// The tensors that are split, and all such lists.
        with: Vec<String>,
        /// Only the tensors.
        without: Vec<String>,
    },
    /// It has no rows.
    #[error("the batch is empty: {0} has 0 rows\nhelp: skip empty batches")]
    Empty(String),
    /// Nothing has a first dimension.
    #[error(
        "no argument has a batch dimension (got {0})\nhelp: pass the batch as a tensor, or name a \
         list or array of samples in split=[...]"
    )]
    Missing(String),
    /// `split` names something that is not there.
    #[error(
        "split names {selector:?}, but no tensor or list with a batch dimension goes by that name\n\
         help: this call has {names}"
    )]
    Unknown {
        /// As given.
        selector: String,
        /// What there is.
        names: String,
    },
}

/// The batch in one call's arguments.
#[derive(Debug, PartialEq, Eq)]
pub struct Batch {
    /// Its size.
    pub rows: u64,
    /// For each leaf, whether to cut it. The others go whole to every chunk.
    pub is_split: Vec<bool>,
    /// Equal for batches whose rows have the same shapes.
    pub row_signature: u64,
    /// The arguments that are cut.
    pub names: Vec<String>,
    /// Lists that nobody has named, but that are as long as the batch.
    unnamed: Vec<String>,
}

impl Batch {
    /// Splits what `selectors` name, or else every tensor that has a first dimension. Either way,
    /// a tensor whose first dimension is 1 broadcasts.
    pub fn find(leaves: &[Leaf], selectors: Option<&[String]>) -> Result<Batch, BatchError> {
        let names = || {
            let names: Vec<_> = leaves.iter().map(Leaf::name).collect();
            if names.is_empty() { "no arguments".into() } else { names.join(", ") }
        };
        let is_tensor = |leaf: &Leaf| matches!(leaf.content, Content::Tensor(_));
        for selector in selectors.unwrap_or_default() {
            if !leaves.iter().any(|leaf| leaf.rows().is_some() && leaf.is_selected_by(selector)) {
                return Err(BatchError::Unknown { selector: selector.clone(), names: names() });
            }
        }
        let rows_of = |leaf: &Leaf| {
            leaf.rows().filter(|_| match selectors {
                Some(selectors) => selectors.iter().any(|it| leaf.is_selected_by(it)),
                None => is_tensor(leaf),
            })
        };
        let candidates = || leaves.iter().filter_map(|leaf| Some((leaf, rows_of(leaf)?)));
        let mut sized = candidates().filter(|&(leaf, rows)| rows != 1 || !is_tensor(leaf));
        let first = sized.next().or_else(|| candidates().next());
        let (first, rows) = first.ok_or_else(|| BatchError::Missing(names()))?;
        if let Some((other, its_rows)) = sized.find(|&(_, its_rows)| its_rows != rows) {
            let (first, second) = ((first.name(), rows), (other.name(), its_rows));
            return Err(BatchError::Mismatch { first, second });
        }
        if rows == 0 {
            return Err(BatchError::Empty(first.name()));
        }
        let is_split: Vec<_> = leaves.iter().map(|leaf| rows_of(leaf) == Some(rows)).collect();
        let mut signature = DefaultHasher::new();
        for (leaf, &is_split) in leaves.iter().zip(&is_split) {
            if let Content::Tensor(shape) = &leaf.content {
                shape[usize::from(is_split)..].hash(&mut signature);
            }
        }
        let cut = leaves.iter().zip(&is_split).filter(|(_, is_split)| **is_split);
        let names = cut.map(|(leaf, _)| leaf.name()).collect();
        let is_unnamed = |it: &&Leaf| selectors.is_none() && it.content == Content::Items(rows);
        let unnamed = leaves.iter().filter(is_unnamed).map(Leaf::name).collect();
        Ok(Batch { rows, is_split, row_signature: signature.finish(), names, unnamed })
    }

    /// Says what a chunk of so many `rows` was given.
    pub fn note(&self, rows: u64) -> String {
        const MOST_NAMED: usize = 6;
        let more = if self.names.len() > MOST_NAMED { " and more" } else { "" };
        format!(
            "note: lowtide.chunked passed {rows} of the {} rows of {}{more}, and all of any other \
             argument; if that is wrong, put the batch first and name what carries it in split=[...]",
            self.rows,
            self.names[..self.names.len().min(MOST_NAMED)].join(", ")
        )
    }

    /// Fails if it is unclear what belongs in a chunk that is less than the whole batch.
    pub fn check_cut(&self) -> Result<(), BatchError> {
        let Some(name) = self.unnamed.first().cloned() else { return Ok(()) };
        let (with, without) = ([&self.names[..], &self.unnamed].concat(), self.names.clone());
        Err(BatchError::Ambiguous { name, rows: self.rows, with, without })
    }
}
