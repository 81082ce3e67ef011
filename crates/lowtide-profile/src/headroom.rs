//! How much of a CUDA device `Budget("auto")` must leave unused, so that reserved memory fits.
//!
//! Reserved memory on a roomy card says little, because the allocator gives its cache back when it
//! has to. So the last step is replayed through the allocator's model, from the layout that the next
//! will find, to learn the least card that would serve it. What that is above the step's active
//! peak is lost to fragmentation.

use lowtide_hooks::Request;
use lowtide_timeline::cuda::{Settings, smallest_capacity};
use lowtide_timeline::{Action, Block, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

/// Every step is studied at first, while plans and optimizer state are still changing.
const EARLY_STEPS: u64 = 6;
/// The next plan fragments differently, so the loss that was seen counts this many times.
const SAFETY: u64 = 2;
/// The margin's bounds, in hundredths of what is free.
const LEAST_MARGIN: u64 = 10;
const MOST_MARGIN: u64 = 60;
/// Each new margin means a new plan, so it changes by no less.
const NOTCH: u64 = 4;

/// What one budget has learned.
#[derive(Debug, Default)]
pub struct Headroom {
    steps: u64,
    /// The most that fragmentation has cost.
    loss: u64,
    /// The device has refused an allocation, so the margin may only grow.
    was_refused: bool,
}

impl Headroom {
    /// Counts a step, and says whether to study it. Later on, ever fewer are.
    pub fn begin(&mut self) -> bool {
        self.steps += 1;
        self.steps <= EARLY_STEPS || self.steps.is_power_of_two()
    }

    /// The device refused an allocation of the last step.
    pub fn note_refusal(&mut self) {
        (self.was_refused, self.steps) = (true, 2);
    }

    /// Rehearses the next step: the last one's `requests`, from the present `layout`.
    pub fn rehearse(&mut self, mut layout: Trace, requests: &[Request]) {
        let trace = &mut layout;
        trace.events.truncate(trace.opening);
        let addresses = trace.events.iter().filter_map(|event| match event.action {
            Action::Alloc(id) => trace[id].address,
            _ => None,
        });
        // What the last step made to last, such as optimizer state, will not be made again.
        let mut lasting: FxHashSet<_> = addresses.collect();
        let repeated = requests.iter().rev().filter(|it| !(lasting.remove(&it.0) && it.1 > 0));
        let mut live = FxHashMap::default();
        for &(address, change) in repeated.collect::<Vec<_>>().into_iter().rev() {
            if change > 0 {
                live.insert(address, trace.alloc(0, Block::of(change as u64)));
            } else if let Some(id) = live.remove(&address) {
                trace.push(0, Action::Free(id));
            }
        }
        let needed = smallest_capacity(trace, &Settings::recorded(&trace.settings));
        self.loss = self.loss.max(needed.saturating_sub(trace.peaks().active));
    }

    /// The hundredths of `free` bytes to leave unused, where `present` are now. `least_growth`
    /// tells how many of those bytes a step cannot do without.
    pub fn margin(&self, present: u64, free: u64, least_growth: impl FnOnce() -> u64) -> u64 {
        let wanted = (100 * SAFETY * self.loss).div_ceil(free.max(1)) + LEAST_MARGIN / 2;
        let wanted = wanted.clamp(LEAST_MARGIN, MOST_MARGIN);
        // The first step follows no plan, so it is a poor guide to the next.
        let may_shrink = self.steps > 2 && !self.was_refused && wanted + NOTCH <= present;
        match () {
            _ if may_shrink => wanted,
            _ if wanted > present => {
                // Near its floor a step recomputes without end, and saves almost nothing more.
                let least = least_growth();
                let spare = 100 * free.saturating_sub(least + least / 8) / free.max(1);
                wanted.max(present + NOTCH).min(spare).max(present)
            }
            _ => present,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: i64 = 1 << 20;

    fn margin_after(requests: &[Request], least_growth: u64) -> u64 {
        let mut headroom = Headroom::default();
        for _ in 0..3 {
            assert!(headroom.begin());
            headroom.rehearse(Trace::default(), requests);
        }
        headroom.margin(28, 1000 << 20, || least_growth)
    }

    #[test]
    fn a_cache_that_can_be_given_back_costs_nothing() {
        assert_eq!(
            margin_after(&[(1, 400 * MIB), (1, -400 * MIB), (2, 500 * MIB)], 0),
            LEAST_MARGIN
        );
    }

    #[test]
    fn a_segment_that_a_small_block_pins_is_paid_for() {
        let pinned = [(1, 220 * MIB), (1, -220 * MIB), (2, 20 * MIB), (3, 500 * MIB)];
        assert_eq!(margin_after(&pinned, 0), 45);
        assert_eq!(margin_after(&pinned, 560 << 20), 37);
    }
}
