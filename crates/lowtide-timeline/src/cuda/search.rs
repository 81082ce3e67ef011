//! The smallest capacity at which a trace replays.
//!
//! More room does not always help: a cache released at another moment leaves another layout. So
//! capacities are tried in rising order. A failed replay tells the next one that would go otherwise.

use super::replay::{Replay, Script};
use super::{DRIVER_PAGE, Settings, UNLIMITED};
use crate::timeline::{Action, Trace};

/// After replaying this many events in all, the search goes on by halving.
const EXACT_EFFORT: usize = 2_000_000;
/// After this many, it stops as soon as it is within 1%.
const FULL_EFFORT: usize = 3_500_000;

/// The smallest capacity, in steps of 2 MiB, at which no request of `trace` is refused.
///
/// For a very long trace it is a capacity that works, within 1% of one that does not.
pub fn smallest_capacity(trace: &Trace, settings: &Settings) -> u64 {
    Script::new(trace, settings).smallest_capacity(None).0
}

impl Script<'_> {
    /// The capacity and its replay. `enough` is such a pair that is known to work.
    pub(crate) fn smallest_capacity(&self, enough: Option<(u64, Replay)>) -> (u64, Replay) {
        let tighten = |(capacity, replay): (u64, Replay)| {
            let used = if self.ignores_spare_room() { replay.most_charged } else { capacity };
            (used.min(capacity), replay)
        };
        let mut best = enough.or(self.roomy.map(|replay| (UNLIMITED, replay))).map(tighten);
        let mut low = self.floor();
        let (mut effort, mut stride) = (0, low / 400);
        while low < best.map_or(UNLIMITED, |(high, _)| high) {
            let room = best.map_or(UNLIMITED, |(high, _)| high) - low;
            if effort > FULL_EFFORT && room < low / 100 {
                break;
            }
            let mut capacity = low;
            if effort > EXACT_EFFORT {
                // The answer mostly lies just above, where halving alone would come last.
                stride = (stride * 3).max(DRIVER_PAGE).min(room / 2);
                capacity += stride / DRIVER_PAGE * DRIVER_PAGE;
            }
            let replay = self.probe(capacity);
            effort += replay.n_events + self.trace.opening + 1;
            if replay.finished {
                best = Some(tighten((capacity, replay)));
            } else if self.settings.active_gc_threshold().is_some() {
                // The collector's goal moves with the capacity.
                low = capacity + DRIVER_PAGE;
            } else {
                low = replay.next_capacity.max(capacity + 1).next_multiple_of(DRIVER_PAGE);
            }
        }
        best.unwrap_or_else(|| (UNLIMITED, self.run(UNLIMITED)))
    }

    /// No capacity below the peak of the rounded requests can work.
    pub(crate) fn floor(&self) -> u64 {
        let trace = self.trace;
        let mut counted = vec![0; trace.blocks.len()];
        let (mut level, mut peak) = (0u64, 0);
        for (index, event) in trace.events.iter().enumerate() {
            let mut refused = 0;
            match event.action {
                Action::Alloc(id) if trace[id].requested > 0 => {
                    let rounded = self.settings.round(trace[id].requested);
                    let adopted = index < trace.opening && self.keeps_layout();
                    counted[id.0 as usize] = if adopted { trace[id].size } else { rounded };
                    level += counted[id.0 as usize];
                }
                Action::Refuse(id) => refused = self.settings.round(trace[id].requested),
                Action::Defer(id) | Action::Free(id) => {
                    level -= std::mem::take(&mut counted[id.0 as usize]);
                }
                _ => {}
            }
            if index >= trace.first_moment() {
                peak = peak.max(level + refused);
            }
        }
        let least = (peak as f64 / self.settings.fraction.unwrap_or(1.0)) as u64;
        least.min(UNLIMITED).next_multiple_of(DRIVER_PAGE)
    }
}
