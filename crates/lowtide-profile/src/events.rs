//! A device's events, thinned by cutting out the stretches of a long run that tell nothing new.
//!
//! The start, the peaks, the last refusal and the end are spared. In a cut, only blocks that come
//! and go within it are removed, so every level outside the cuts stays exact.

use std::ops::Range;

use lowtide_timeline::Peaks;
use rustc_hash::FxHashSet;

/// Thinning spares one such length around each landmark, and four at the end.
pub(crate) const STRETCH: usize = 50_000;

/// Blocks are known by their serials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Happening {
    Alloc(u64),
    Free(u64),
    Refuse(u64),
    Reserved(u64),
}

/// The events that thinning must spare, each by its index.
#[derive(Clone, Copy, Debug, Default)]
struct Landmarks {
    opening: usize,
    active: usize,
    reserved: usize,
    refusal: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Events {
    /// With their times in microseconds.
    events: Vec<(u64, Happening)>,
    landmarks: Landmarks,
    peaks: Peaks,
    left_out: (u64, u64),
    /// How many events the last thinning left.
    thinned_to: usize,
}

impl Events {
    pub fn all(&self) -> &[(u64, Happening)] {
        &self.events
    }

    pub fn peaks(&self) -> Peaks {
        self.peaks
    }

    /// The events, and the microseconds, that thinning has removed.
    pub fn left_out(&self) -> (u64, u64) {
        self.left_out
    }

    /// How many events only set up what was there before recording began.
    pub fn opening(&self) -> usize {
        self.landmarks.opening
    }

    pub fn end_opening(&mut self) {
        self.landmarks.opening = self.events.len();
    }

    /// Adds an event, after which so many bytes are `active` and `reserved`.
    pub fn push(&mut self, time: u64, happening: Happening, active: u64, reserved: u64) {
        let index = self.events.len();
        if active > self.peaks.active {
            (self.peaks.active, self.landmarks.active) = (active, index);
        }
        if reserved > self.peaks.reserved {
            (self.peaks.reserved, self.landmarks.reserved) = (reserved, index);
        }
        if let Happening::Refuse(_) = happening {
            self.landmarks.refusal = index;
        }
        let earliest = self.events.last().map_or(0, |&(time, _)| time);
        self.events.push((time.saturating_sub(self.left_out.1).max(earliest), happening));
    }

    /// Returns the serials of the blocks that no event mentions any more.
    pub fn thin_if_long(&mut self, stretch: usize) -> Vec<u64> {
        if self.events.len() <= (10 * stretch).max(self.thinned_to + 2 * stretch) {
            return Vec::new();
        }
        // From the end, so that the earlier ranges stay where they are.
        let gone = self.cuts(stretch).into_iter().rev().flat_map(|cut| self.cut(cut)).collect();
        self.thinned_to = self.events.len();
        gone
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

    fn cut(&mut self, range: Range<usize>) -> FxHashSet<u64> {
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
        self.left_out = (self.left_out.0 + removed as u64, self.left_out.1 + ended - began);
        let Landmarks { active, reserved, refusal, .. } = &mut self.landmarks;
        for place in [active, reserved, refusal].into_iter().filter(|place| **place >= range.end) {
            *place -= removed;
        }
        gone
    }
}
