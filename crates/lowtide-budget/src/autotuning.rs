//! Tells the one-off memory of autotuning from what a step needs.
//!
//! The first time that they meet some shapes, cuDNN, Triton and Inductor may try out many kernels,
//! with workspaces of up to all the free memory. Such work is a *trial*: its peak is reported, but
//! the step is not refused for it, and no plan is made around it. If the memory is taken again in
//! a later iteration, it counts.

use lowtide_units::{Bytes, Digest};

use crate::meter::Measurements;

/// Work that only may try out kernels is not forgiven in more iterations in a row than this. Shapes
/// that change at every step would otherwise never be held to the limit.
const MOST_IN_A_ROW: u32 = 2;

/// Whether an op tries out kernels the first time that it meets some shapes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Search {
    /// It is one of PyTorch's own, with a fixed choice of kernel.
    #[default]
    No,
    /// It is custom or compiled code on an accelerator.
    Perhaps,
    /// It is a convolution whose kernels each thread times for itself.
    Yes,
}

/// What a budget knows of the work that may try out kernels.
#[derive(Default)]
pub(crate) struct Autotuning {
    /// The growth that was set aside for each kind of work that has been met, or 0.
    met: Measurements<Bytes>,
    /// The surest of this iteration's new work. What comes after is on trial too,
    /// since Triton's trials repeat ops that are not new.
    new_work: Search,
    is_trial: bool,
    is_in_doubt: bool,
    has_passed_limit: bool,
    passed_in_a_row: u32,
}

impl Autotuning {
    /// Notes a forward op, and says whether it is a trial.
    pub fn meets(&mut self, work: Digest, search: Search) -> bool {
        if search == Search::No {
            return false;
        }
        if self.is_new(work) {
            self.new_work = self.new_work.max(search);
        }
        self.forgives(search.min(self.new_work))
    }

    /// True the first time that it is asked about `work`.
    pub fn is_new(&mut self, work: Digest) -> bool {
        let is_new = self.met.get(work).is_none();
        self.met.merge(work, Bytes::ZERO, Bytes::max);
        is_new
    }

    /// Whether the backward of this iteration's work is on trial.
    pub fn forgives_backward(&self) -> bool {
        self.forgives(self.new_work)
    }

    fn forgives(&self, search: Search) -> bool {
        search == Search::Yes || (search == Search::Perhaps && self.passed_in_a_row < MOST_IN_A_ROW)
    }

    /// Whether the work in progress is a trial.
    pub fn is_trial(&self) -> bool {
        self.is_trial
    }

    pub fn set_trial(&mut self, is_trial: bool) {
        self.is_trial = is_trial;
    }

    /// A trial has taken far more than was expected, and is left out of the iteration's trace.
    pub fn set_aside(&mut self, work: Digest, growth: Bytes) {
        self.met.merge(work, growth, Bytes::max);
        self.is_in_doubt = true;
    }

    /// A trial has passed the limit.
    pub fn note_overshoot(&mut self) {
        (self.is_in_doubt, self.has_passed_limit) = (true, true);
    }

    /// Whether the iteration's trace may say more or less than the next iteration will need.
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    pub fn growth_set_aside(&self, work: Digest) -> Option<Bytes> {
        self.met.get(work).filter(|&growth| growth > Bytes::ZERO)
    }

    /// Returns whether its trace is in doubt.
    pub fn end_iteration(&mut self) -> bool {
        let has_passed_limit = std::mem::take(&mut self.has_passed_limit);
        self.passed_in_a_row = if has_passed_limit { self.passed_in_a_row + 1 } else { 0 };
        (self.new_work, self.is_trial) = (Search::No, false);
        std::mem::take(&mut self.is_in_doubt)
    }
}
