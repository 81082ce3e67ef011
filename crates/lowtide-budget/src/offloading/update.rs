//! Keeps an optimizer's step inside the limit, also where no block is open around it.
//!
//! Its kernels read and write what is away where it lies, each byte once. What it allocates above
//! the limit is spilled, and its lists are cut so that their temporaries are small.

use lowtide_text::{Limit, LimitKind};
use lowtide_units::Bytes;

use crate::budget::Budget;

/// So much of what a device has free may be in fragments, and one part in this many of the rest.
const FRAGMENTS: (Bytes, u64) = (Bytes(20 << 20), 32);
/// A foreach optimizer holds at most so many temporaries of a list's size.
const TEMPORARIES: u64 = 4;

#[derive(Default)]
pub(super) struct Lessons {
    /// Of the last block.
    target: Bytes,
    utmost: Bytes,
    ceiling: Option<Bytes>,
    /// What the last optimizer had off the device.
    sizes: UpdateSizes,
}

/// The tensors of an optimizer that is about to step.
#[derive(Clone, Copy, Debug, Default)]
pub struct UpdateSizes {
    /// The state that it is sure to allocate.
    pub new_state: Bytes,
    /// What it takes besides while it updates its largest weight.
    pub temporaries: Bytes,
    /// What the device has free.
    pub free: Bytes,
    /// Its weights, gradients and state that are away.
    pub read: Bytes,
    /// The same without gradients.
    pub written: Bytes,
}

/// How an optimizer's step is to run.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// Requests that would pass this many bytes in use are spilled. Otherwise only refused ones are.
    pub spill_level: Option<Bytes>,
    /// What the tier should have room for.
    pub spilled: Bytes,
    /// The new state that would pass a limit that covers it, unless the tier takes it.
    pub over_limit: Bytes,
    /// The same of state and temporaries, for the device itself.
    pub over_device: Bytes,
    /// The most bytes of weights in one list.
    pub list_bytes: Bytes,
}

impl super::Lessons {
    /// A backward or a block has ended, which had so much room.
    pub fn note_bounds(&mut self, (target, utmost): (Bytes, Bytes), ceiling: Option<Bytes>) {
        self.update = Lessons { target, utmost, ceiling, ..self.update };
    }

    /// Charges the step with an update like the last one. Returns what it has written to a tier.
    pub fn charge_update(&mut self) -> Bytes {
        self.traffic.timeline.block(self.update.sizes.read);
        self.traffic.written + self.update.sizes.written
    }
}

impl Budget {
    /// An optimizer is about to step, with `now` bytes in use. Outside a block, an extra limit
    /// does not cover it.
    pub fn plan_update(
        &mut self,
        (now, sizes): (Bytes, UpdateSizes),
        is_in_block: bool,
        is_elective: bool,
    ) -> Update {
        let offloading = &mut self.learned.offloading;
        let Lessons { target, utmost, ceiling, .. } = offloading.update;
        let is_tight = offloading.is_on || now + sizes.new_state > utmost;
        let level = if is_tight { target } else { utmost };
        let is_covered = is_in_block || self.judge.kind() == LimitKind::Total;
        let (spills, is_binding) = match self.judge.limit() {
            Limit::Bytes(_) => (is_covered, is_covered),
            Limit::Auto => (is_tight, false),
            Limit::Min => ((is_elective || offloading.is_on) && is_covered, false),
        };
        let (need, free) = (sizes.new_state + sizes.temporaries, sizes.free.above(FRAGMENTS.0));
        let over_device = need.above(free - free / FRAGMENTS.1);
        // A temporary cannot be split between the two.
        let over_device = if over_device > Bytes::ZERO {
            over_device.max(sizes.temporaries / 2)
        } else {
            over_device
        };
        let over = |level: Bytes, bytes: Bytes| (now + bytes).above(level).min(bytes);
        let [spilled, spilled_state] =
            [need, sizes.new_state].map(|it| if spills { over(level, it) } else { Bytes::ZERO });
        let (read, written) = (sizes.read + spilled_state, sizes.written + spilled_state);
        offloading.update.sizes = UpdateSizes { read, written, ..sizes };
        let ceiling = ceiling.filter(|_| is_binding);
        Update {
            spill_level: spills.then_some(level),
            spilled: spilled.max(over_device),
            over_limit: ceiling.map_or(Bytes::ZERO, |it| over(it, sizes.new_state)),
            over_device,
            list_bytes: utmost.above(now + sizes.new_state) / TEMPORARIES,
        }
    }
}
