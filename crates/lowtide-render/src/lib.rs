//! Summaries, pages and pictures of memory timelines. Takes plain data and does no I/O.
//!
//! Every name in a timeline comes from a user's code, so each view escapes it for its medium.

mod json;
mod medium;
mod page;
mod palette;
mod picture;
mod summary;
mod verdict;
mod words;

use lowtide_timeline::Timeline;

pub use json::{peaks_json, verdict_json};
pub use medium::Medium;
pub use page::{notebook, page};
pub use picture::{png, svg};
pub use summary::summary;
pub use verdict::{no_history_text, partial_text, verdict_text};

/// A timeline and what to call it. Given several, a view compares the others with the first.
#[derive(Clone, Copy, Debug)]
pub struct Named<'a> {
    /// Usually the path of its file.
    pub name: &'a str,
    /// What to show.
    pub timeline: &'a Timeline,
}
