//! Active and reserved bytes after each event.

use crate::timeline::{Action, DeviceKind, Kind, Peaks, Timeline, Trace};

/// The totals at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level {
    /// Whole blocks in use.
    pub active: u64,
    /// What the allocator holds. Never below `active`.
    pub reserved: u64,
    /// `active`, indexed by `Kind as usize`.
    pub by_kind: [u64; Kind::ALL.len()],
}

struct Meter {
    level: Level,
    is_active: Vec<bool>,
}

impl Meter {
    #[inline]
    fn apply(&mut self, trace: &Trace, action: Action) -> Level {
        let Meter { level, is_active } = self;
        match action {
            Action::Alloc(id) if !is_active[id.0 as usize] => {
                is_active[id.0 as usize] = true;
                level.active += trace[id].size;
                level.by_kind[trace[id].kind as usize] += trace[id].size;
            }
            Action::Defer(id) | Action::Free(id) if is_active[id.0 as usize] => {
                is_active[id.0 as usize] = false;
                level.active -= trace[id].size;
                level.by_kind[trace[id].kind as usize] -= trace[id].size;
            }
            Action::Reserve(id) => level.reserved += trace[id].size,
            Action::Release(id) => level.reserved -= trace[id].size.min(level.reserved),
            Action::Reserved(bytes) => level.reserved = bytes,
            _ => {}
        }
        Level { reserved: level.reserved.max(level.active), ..*level }
    }
}

impl Trace {
    /// The level after each event, those of the opening included.
    pub fn levels(&self) -> impl Iterator<Item = Level> {
        let mut meter =
            Meter { level: Level::default(), is_active: vec![false; self.blocks.len()] };
        self.events.iter().map(move |event| meter.apply(self, event.action))
    }

    /// The first event after which the state is one that really was: the last of the opening.
    pub fn first_moment(&self) -> usize {
        self.opening.saturating_sub(1)
    }

    /// The levels that really were, each with the index of the event that led to it.
    pub fn moments(&self) -> impl Iterator<Item = (usize, Level)> {
        self.levels().enumerate().skip(self.first_moment())
    }

    /// The highest levels.
    pub fn peaks(&self) -> Peaks {
        self.moments().fold(Peaks::default(), |peaks, (_, level)| Peaks {
            active: peaks.active.max(level.active),
            reserved: peaks.reserved.max(level.reserved),
        })
    }

    /// The first moment at which active memory is highest. None if there are no events.
    pub fn peak_moment(&self) -> Option<(usize, Level)> {
        self.moments().reduce(|best, next| if next.1.active > best.1.active { next } else { best })
    }

    /// Whether any request failed.
    pub fn ran_out(&self) -> bool {
        self.events.iter().any(|event| matches!(event.action, Action::Refuse(_)))
    }

    /// Whether any request was recorded. If not, the trace shows one moment and no peak.
    pub fn has_history(&self) -> bool {
        let mut recorded = self.events.iter().skip(self.opening);
        recorded.any(|event| matches!(event.action, Action::Alloc(_) | Action::Refuse(_)))
    }
}

impl Timeline {
    /// The trace that a user most likely means: an accelerator's, with a history, and the fullest.
    pub fn main_trace(&self) -> Option<&Trace> {
        if let [only] = &self.traces[..] {
            return Some(only);
        }
        self.traces.iter().rev().max_by_key(|trace| {
            (trace.has_history(), trace.device.kind != DeviceKind::Cpu, trace.peaks().active)
        })
    }
}
