//! Bounds a ledger's memory, by cutting out the stretches of a long run that tell nothing new.
//!
//! The start, the peaks, the last refusal and the end are spared. In a cut, only blocks that come
//! and go within it are removed, so every level outside the cuts stays exact.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::ledger::{Happening, Landmarks, Ledger};

/// Thinning spares one such length around each landmark, and four at the end.
pub(crate) const STRETCH: usize = 50_000;

impl Ledger {
    pub fn thin_if_long(&mut self, stretch: usize) {
        if self.events.len() > (10 * stretch).max(self.thinned_to + 2 * stretch) {
            // From the end, so that the earlier ranges stay where they are.
            self.cuts(stretch).into_iter().rev().for_each(|cut| self.cut(cut));
            self.thinned_to = self.events.len();
        }
    }

    fn cuts(&self, stretch: usize) -> Vec<Range<usize>> {
        let Landmarks { opening, active, reserved, refusal } = self.landmarks;
        let around = |at: usize| at.saturating_sub(stretch / 2)..at + stretch / 2;
        let end = self.events.len();
        let mut spared = [
            0..opening + stretch,
            around(active),
            around(reserved),
            around(refusal),
            end - 4 * stretch..end,
        ];
        spared.sort_by_key(|range| range.start);
        let mut reached = 0;
        let gaps = spared.into_iter().map(|range| {
            let gap = reached..range.start;
            reached = reached.max(range.end);
            gap
        });
        gaps.filter(|gap| !gap.is_empty()).collect()
    }

    fn cut(&mut self, range: Range<usize>) {
        let (mut born, mut gone, mut reading) = (FxHashSet::default(), FxHashSet::default(), None);
        for &(_, happening) in &self.events[range.clone()] {
            match happening {
                Happening::Alloc(serial) => drop(born.insert(serial)),
                Happening::Free(serial) if !born.contains(&serial) => {}
                Happening::Free(serial) | Happening::Refuse(serial) => drop(gone.insert(serial)),
                Happening::Reserved(_) => reading = Some(happening),
            }
        }
        let stays = |happening: &Happening| match happening {
            Happening::Alloc(it) | Happening::Free(it) | Happening::Refuse(it) => {
                !gone.contains(it)
            }
            Happening::Reserved(_) => false,
        };
        let (began, ended) = (self.events[range.start].0, self.events[range.end - 1].0);
        let happenings = self.events[range.clone()].iter().map(|&(_, happening)| happening);
        let left: Vec<_> = happenings.filter(stays).chain(reading).map(|it| (began, it)).collect();

        let removed = range.len() - left.len();
        self.events[range.end..].iter_mut().for_each(|(time, _)| *time -= ended - began);
        self.events.splice(range.clone(), left);
        self.records.retain(|serial, _| !gone.contains(serial));
        self.left_out = (self.left_out.0 + removed as u64, self.left_out.1 + ended - began);
        let Landmarks { active, reserved, refusal, .. } = &mut self.landmarks;
        for place in [active, reserved, refusal].into_iter().filter(|place| **place >= range.end) {
            *place -= removed;
        }
    }
}

#[cfg(test)]
mod tests {
    use lowtide_timeline::{Action, Block, Device, Labels};

    use super::*;

    #[test]
    fn a_long_run_stays_short_and_keeps_its_peaks_its_refusal_and_its_last_level() {
        for seed in 0..10 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ledger = Ledger::new(Device::default());
            let refused_at = random.u64(..20_000);
            for serial in 0..20_000 {
                match random.u8(..10) {
                    _ if serial == refused_at => ledger.refuse(serial, serial, 77),
                    0 => ledger.reserve(serial, ledger.active + random.u64(..9000)),
                    1..4 => drop(ledger.free(serial, random.u64(..30))),
                    _ => {
                        ledger.alloc(serial, serial, random.u64(..30), Block::of(random.u64(..999)))
                    }
                }
                ledger.thin_if_long(100);
            }
            assert!(ledger.events.len() < 1200 && ledger.records.len() < 1200);
            let trace = ledger.trace(&mut Labels::default());
            assert_eq!(trace.peaks(), ledger.peaks);
            assert_eq!(trace.levels().last().unwrap().active, ledger.active);
            assert!(trace.events.iter().any(|it| matches!(it.action, Action::Refuse(_))));
            assert!(trace.events.is_sorted_by_key(|event| event.time_us));
        }
    }
}
