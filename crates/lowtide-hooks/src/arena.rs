//! Cuts one address range into blocks, and keeps freed pages mapped for the next block.
//!
//! Free space is *warm* if its pages are mapped and *cold* if not. Neighbours merge, so memory that
//! held many activations can hold one large gradient without a page fault.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Each free range may cost the process a mapping, and Linux allows about 65,000.
const MOST_RANGES: usize = 1 << 14;

/// The operating system's side of an [`Arena`]. Both calls return false if they changed nothing.
pub(crate) trait Pages {
    fn map(&mut self, range: Range<usize>) -> bool;
    fn unmap(&mut self, range: Range<usize>) -> bool;
}

#[derive(Clone, Copy)]
struct Gap {
    len: usize,
    warm: bool,
}

/// All lengths are multiples of the page size.
pub(crate) struct Arena<P> {
    pages: P,
    gaps: BTreeMap<usize, Gap>,
    /// The length and start of each warm gap.
    warm: BTreeSet<(usize, usize)>,
    blocks: BTreeMap<usize, usize>,
    cached: usize,
}

impl<P: Pages> Arena<P> {
    pub fn new(pages: P, span: Range<usize>) -> Self {
        let gaps = BTreeMap::from([(span.start, Gap { len: span.len(), warm: false })]);
        Arena { pages, gaps, warm: BTreeSet::new(), blocks: BTreeMap::new(), cached: 0 }
    }

    /// The bytes that are mapped and in no block.
    pub fn cached(&self) -> usize {
        self.cached
    }

    /// A block, in the smallest warm gap that holds it or else where the fewest pages are cold.
    pub fn take(&mut self, len: usize) -> Option<usize> {
        let start = match self.warm.range((len, 0)..).next() {
            Some(&(_, start)) => start,
            None => {
                let start = self.warmest_run(len)?;
                self.pages.map(start..start + len).then_some(start)?
            }
        };
        let (mut at, end) = (start, start + len);
        while at < end {
            let gap = self.remove(at);
            at += gap.len;
            if at > end {
                self.insert(end, Gap { len: at - end, ..gap });
            }
        }
        self.blocks.insert(start, len);
        Some(start)
    }

    /// Takes back the block at `start`, and keeps its pages.
    pub fn give_back(&mut self, start: usize) {
        if let Some(len) = self.blocks.remove(&start) {
            self.insert(start, Gap { len, warm: true });
        }
    }

    /// Unmaps `bytes` of the cache, or all of it. The smallest gaps are the least use, and go first.
    pub fn shed(&mut self, mut bytes: usize) {
        while let Some(&(len, start)) = self.warm.first().filter(|_| bytes > 0) {
            let kept = len.saturating_sub(bytes);
            if !self.pages.unmap(start + kept..start + len) {
                return;
            }
            self.remove(start);
            self.insert(start + kept, Gap { len: len - kept, warm: false });
            if kept > 0 {
                self.insert(start, Gap { len: kept, warm: true });
            }
            bytes -= len - kept;
        }
    }

    fn warmest_run(&self, len: usize) -> Option<usize> {
        let cold_bytes = |start: usize| {
            let (mut at, mut cold, end) = (start, 0, start + len);
            for (&next, gap) in self.gaps.range(start..end) {
                if next != at {
                    return None;
                }
                at += gap.len;
                cold += if gap.warm { 0 } else { at.min(end) - next };
            }
            (at >= end).then_some((cold, start))
        };
        let starts = self.gaps.keys().filter(|_| self.gaps.len() < MOST_RANGES);
        starts.filter_map(|&start| cold_bytes(start)).min().map(|(_, start)| start)
    }

    fn remove(&mut self, start: usize) -> Gap {
        let gap = self.gaps.remove(&start).expect("a gap starts here");
        if gap.warm {
            self.warm.remove(&(gap.len, start));
            self.cached -= gap.len;
        }
        gap
    }

    fn insert(&mut self, mut start: usize, mut gap: Gap) {
        if self.gaps.get(&(start + gap.len)).is_some_and(|next| next.warm == gap.warm) {
            gap.len += self.remove(start + gap.len).len;
        }
        if let Some((&before, previous)) = self.gaps.range(..start).next_back()
            && before + previous.len == start
            && previous.warm == gap.warm
        {
            gap.len += self.remove(before).len;
            start = before;
        }
        self.gaps.insert(start, gap);
        if gap.warm {
            self.warm.insert((gap.len, start));
            self.cached += gap.len;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    /// Pages of one byte.
    #[derive(Default)]
    struct Toy {
        mapped: BTreeSet<usize>,
        faults: usize,
        refuses: bool,
    }

    impl Pages for Toy {
        fn map(&mut self, range: Range<usize>) -> bool {
            if !self.refuses {
                self.faults += range.filter(|&page| self.mapped.insert(page)).count();
            }
            !self.refuses
        }

        fn unmap(&mut self, mut range: Range<usize>) -> bool {
            !self.refuses && range.all(|page| self.mapped.remove(&page))
        }
    }

    #[test]
    fn small_blocks_merge_into_a_large_one_and_only_the_rest_faults() {
        let mut arena = Arena::new(Toy::default(), 0..1000);
        let blocks: Vec<_> = (0..10).map(|_| arena.take(10).unwrap()).collect();
        blocks.into_iter().for_each(|start| arena.give_back(start));
        assert_eq!(arena.take(130), Some(0));
        assert_eq!((arena.pages.faults, arena.cached()), (130, 0));
        assert_eq!(arena.take(871), None);
    }

    #[derive(Clone, Debug)]
    enum Call {
        Take(usize),
        GiveBack(Index),
        Shed(usize),
    }

    /// Each with whether the system refuses to map and unmap meanwhile.
    fn calls() -> impl Strategy<Value = Vec<(Call, bool)>> {
        let call = prop_oneof![
            2 => (1..60_usize).prop_map(Call::Take),
            2 => any::<Index>().prop_map(Call::GiveBack),
            1 => (0..80_usize).prop_map(Call::Shed),
        ];
        vec((call, prop::bool::weighted(0.1)), 0..1000)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(30))]

        #[test]
        fn blocks_are_mapped_and_apart_whatever_the_system_refuses(calls in calls()) {
            let mut arena = Arena::new(Toy::default(), 100..1500);
            let mut live: Vec<Range<usize>> = Vec::new();
            for (call, refuses) in calls {
                arena.pages.refuses = refuses;
                match call {
                    Call::Take(len) => live.extend(arena.take(len).map(|start| start..start + len)),
                    Call::GiveBack(_) if live.is_empty() => {}
                    Call::GiveBack(which) => {
                        arena.give_back(live.swap_remove(which.index(live.len())).start);
                    }
                    Call::Shed(bytes) => {
                        let before = arena.cached();
                        arena.shed(bytes);
                        let shed = if refuses { 0 } else { bytes.min(before) };
                        prop_assert_eq!(arena.cached(), before - shed);
                    }
                }
                let used: BTreeSet<_> = live.iter().cloned().flatten().collect();
                prop_assert_eq!(used.len(), live.iter().map(Range::len).sum::<usize>());
                prop_assert!(used.is_subset(&arena.pages.mapped));
                prop_assert_eq!(arena.pages.mapped.len(), used.len() + arena.cached());
            }
        }
    }
}
