//! The free parts of a range of addresses or of a file.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each gap, by its start. Neighbours merge.
#[derive(Default)]
pub struct Gaps(BTreeMap<u64, u64>);

impl Gaps {
    /// Takes `len` bytes from the smallest gap that has them, and returns where they start.
    pub fn take(&mut self, len: u64) -> Option<u64> {
        let fitting = self.0.iter().filter(|&(start, end)| end - start >= len);
        let (&start, &end) = fitting.min_by_key(|&(start, end)| end - start)?;
        self.0.remove(&start);
        self.0.extend((start + len < end).then_some((start + len, end)));
        Some(start)
    }

    /// Adds a range that is in no gap.
    pub fn give(&mut self, range: Range<u64>) {
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        let before = self.0.range(..range.start).next_back().filter(|it| *it.1 == range.start);
        self.0.insert(before.map_or(range.start, |it| *it.0), end);
    }

    /// Their bytes together.
    pub fn total(&self) -> u64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }
}
