//! An ordered set for best fit. Replays spend most of their time here.
//!
//! Sizes are sorted into narrow bins, so that each tree is tiny and a bitmap finds the next one.

use std::collections::BTreeSet;

/// Each doubling of size is cut into two to the power of this many bins.
const FINENESS: u32 = 4;
/// Everything below this size shares the first bins.
const FLOOR: u64 = 512;

/// Items by size, then by their own order.
#[derive(Clone, Debug)]
pub(crate) struct BySize<T> {
    bins: Vec<BTreeSet<(u64, T)>>,
    /// A bit for each bin that is not empty.
    filled: [u64; 1 << FINENESS],
}

fn bin(size: u64) -> usize {
    let size = size.max(FLOOR);
    let fraction = (size >> (size.ilog2() - FINENESS)) % (1 << FINENESS);
    ((size.ilog2() - FLOOR.ilog2()) << FINENESS) as usize + fraction as usize
}

impl<T: Copy + Ord> BySize<T> {
    pub fn new() -> BySize<T> {
        BySize { bins: Vec::new(), filled: Default::default() }
    }

    pub fn insert(&mut self, size: u64, item: T) {
        let index = bin(size);
        if index >= self.bins.len() {
            self.bins.resize_with(index + 1, BTreeSet::new);
        }
        self.bins[index].insert((size, item));
        self.filled[index / 64] |= 1 << (index % 64);
    }

    pub fn remove(&mut self, size: u64, item: T) {
        let index = bin(size);
        self.bins[index].remove(&(size, item));
        if self.bins[index].is_empty() {
            self.filled[index / 64] &= !(1 << (index % 64));
        }
    }

    /// The first item of at least `size` that is not before `from` among those of just that size.
    pub fn first_from(&self, size: u64, from: T) -> Option<T> {
        let index = bin(size);
        let own = self.bins.get(index)?;
        let near = own
            .last()
            .filter(|&&last| last >= (size, from))
            .and_then(|_| own.range((size, from)..).next());
        near.or_else(|| self.bins[self.next_filled(index + 1)?].first()).map(|&(_, item)| item)
    }

    /// All items, smallest first.
    pub fn iter(&self) -> impl Iterator<Item = T> {
        let filled =
            std::iter::successors(self.next_filled(0), |index| self.next_filled(index + 1));
        filled.flat_map(|index| &self.bins[index]).map(|&(_, item)| item)
    }

    fn next_filled(&self, from: usize) -> Option<usize> {
        let mut mask = u64::MAX << (from % 64);
        (from / 64..self.filled.len()).find_map(|word| {
            let bits = self.filled[word] & std::mem::replace(&mut mask, u64::MAX);
            (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
        })
    }
}
