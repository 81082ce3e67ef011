//! Says when a step has to keep lasting blocks from pinning the allocator's large segments.
//!
//! What is pinned by a gradient, by optimizer state or by a tensor in use cannot be won back by
//! freeing. Preventing it means emptying the cache a few times in a step, which takes time. So it
//! is done only for an iteration that is larger than any before, or of a size that has proved tight.

use lowtide_units::Bytes;

/// What to do for an iteration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Care {
    /// Empty the cache now: its segments were cut for other sizes.
    pub releases_now: bool,
    /// Empty it when the step ends, since optimizer state may be allocated next.
    pub releases_at_end: bool,
}

/// What a budget knows of its iterations, by the sizes of their first ops.
#[derive(Default)]
pub(crate) struct Pinning {
    largest: Option<Bytes>,
    smallest_tight: Option<Bytes>,
    /// That of the last iteration, if it was guarded.
    last: Option<Bytes>,
}

impl Pinning {
    pub fn note_tight(&mut self, size: Bytes) {
        self.smallest_tight = Some(self.smallest_tight.map_or(size, |it| it.min(size)));
    }

    /// `None` if an iteration of this `size` needs no guard so far.
    pub fn care_for(&mut self, size: Bytes) -> Option<Care> {
        // Sizes that creep up, as in a sorted data set, do not count at every step.
        let is_record = self.largest.is_none_or(|largest| size > largest + largest / 16);
        if is_record {
            self.largest = Some(size);
        }
        let is_guarded = is_record || self.smallest_tight.is_some_and(|it| size >= it - it / 8);
        let last = std::mem::replace(&mut self.last, is_guarded.then_some(size));
        is_guarded.then_some(Care { releases_now: last != Some(size), releases_at_end: is_record })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_and_tight_sizes_are_guarded() {
        let mut pinning = Pinning::default();
        let care = |releases_now, releases_at_end| Some(Care { releases_now, releases_at_end });
        assert_eq!(pinning.care_for(Bytes(800)), care(true, true));
        assert_eq!(pinning.care_for(Bytes(800)), None);
        pinning.note_tight(Bytes(800));
        assert_eq!(pinning.care_for(Bytes(800)), care(true, false));
        assert_eq!(pinning.care_for(Bytes(800)), care(false, false));
        assert_eq!(pinning.care_for(Bytes(400)), None);
    }
}
