//! How much memory a step means to use, which may be less than its limit allows.
//!
//! An allocator cannot hand out every byte. `"auto"` therefore aims below what the device has, and
//! any budget aims lower once the device has refused a request: a refusal can be survived, but it
//! waits for the device and empties the allocator's cache.

use lowtide_units::Bytes;

use crate::plans::MIN_FORWARDS;
use crate::trace::CachedPlan;

/// The aim moves by one part in this many of the step's room, since each move means a new plan.
const NOTCHES: u64 = 16;
/// It rises again after this many steps without a refusal, and twice as many after the next one.
const FIRST_PATIENCE: u32 = 16;

/// What one budget has learned of its device.
#[derive(Default)]
pub(crate) struct Aim {
    /// Above this, the device has been refusing requests.
    cap: Option<Bytes>,
    calm_steps: u32,
    patience: u32,
    /// The cap and the patience when the step began.
    at_start: (Option<Bytes>, u32),
    /// The bytes in use then.
    start: Bytes,
    /// The step's aim but for the cap.
    wish: Option<Bytes>,
    /// What the step has needed so far to run without thrashing.
    need: Bytes,
}

impl Aim {
    /// A step begins with `now` bytes in use. It aims at the `usual` level, or at what the last
    /// step needed if that is more, but never above `most`.
    pub fn open(&mut self, now: Bytes, usual: Option<Bytes>, most: Option<Bytes>) {
        let need = std::mem::take(&mut self.need);
        self.start = now;
        self.wish = usual.zip(most).map(|(usual, most)| usual.max(need).min(most));
        self.calm_steps = self.calm_steps.saturating_add(1);
        if let Some((cap, wish)) = self.cap.zip(self.wish)
            && self.calm_steps > self.patience
        {
            self.cap = Some(cap + self.notch(cap.max(wish.min(cap * 2)))).filter(|&it| it < wish);
            self.calm_steps = 0;
        }
        self.at_start = (self.cap, self.patience);
    }

    /// `None` if the step aims at the lowest peak.
    pub fn level(&self) -> Option<Bytes> {
        self.wish.map(|wish| self.cap.map_or(wish, |cap| cap.min(wish)))
    }

    /// For the rest of the step, but not below `least`.
    pub fn lower(&mut self, bytes: Bytes, least: Bytes) {
        self.wish = self.wish.map(|wish| wish.above(bytes).max(least.min(wish)));
    }

    pub fn note_need(&mut self, bytes: Bytes) {
        self.need.raise_to(bytes);
    }

    /// The device would not have `wanted` bytes in use, and the step had kept more than it must.
    pub fn note_refusal(&mut self, wanted: Bytes) {
        let Some(level) = self.level().map(|level| level.min(wanted)) else { return };
        self.cap = Some(level.above(self.notch(level)));
        self.calm_steps = 0;
        self.patience = (self.at_start.1 * 2).clamp(FIRST_PATIENCE, 1 << 10);
    }

    /// A refusal has ended the step. If `could_free_more`, the next one aims well lower. If not, no
    /// aim would have helped, so the step's refusals say nothing of the smaller ones that follow it.
    pub fn note_failure(&mut self, could_free_more: bool) {
        if could_free_more {
            (0..3).for_each(|_| self.note_refusal(Bytes::MAX));
        } else {
            (self.cap, self.patience) = self.at_start;
        }
    }

    fn notch(&self, level: Bytes) -> Bytes {
        level.above(self.start) / NOTCHES
    }
}

/// Leaves out a plan that costs more than `"min"` would. It is better to pass the aim.
pub(crate) fn unless_thrashing(mut cached: CachedPlan) -> CachedPlan {
    cached.solution.take_if(|it| it.outcome.delay > cached.trace.forward_cost * MIN_FORWARDS);
    cached
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next_step(aim: &mut Aim) -> u64 {
        aim.open(Bytes(100), Some(Bytes(1700)), Some(Bytes(1900)));
        aim.level().unwrap().0
    }

    #[test]
    fn it_rises_to_what_the_last_step_needed_within_bounds() {
        let mut aim = Aim::default();
        for (need, level) in [(0, 1700), (1800, 1800), (5000, 1900), (900, 1700)] {
            aim.note_need(Bytes(need));
            assert_eq!(next_step(&mut aim), level);
        }
    }

    #[test]
    fn a_step_that_could_never_fit_leaves_it_as_it_was() {
        let mut aim = Aim::default();
        next_step(&mut aim);
        aim.note_refusal(Bytes(900));
        aim.note_failure(false);
        assert_eq!(next_step(&mut aim), 1700);
    }

    #[test]
    fn a_refusal_lowers_it_and_it_recovers_ever_more_slowly() {
        let mut aim = Aim::default();
        next_step(&mut aim);
        for patience in [16, 32] {
            aim.note_refusal(Bytes(1750));
            assert_eq!(aim.level(), Some(Bytes(1600)));
            let lowered = std::iter::repeat_with(|| next_step(&mut aim));
            assert_eq!(lowered.take_while(|&level| level < 1700).count(), patience);
        }
    }
}
