//! Tells the one-off memory of autotuning from what a step needs.
//!
//! The first time that they meet some shapes, cuDNN, Triton and Inductor may try out many kernels,
//! with workspaces of up to all the free memory. Such work is a *trial*: its peak is reported, but
//! the step is not refused for it, and no plan is made around it. If the memory is taken again in
//! a later episode, it counts.

use crate::budget::Measurements;

/// What a budget knows of the work that may try out kernels.
#[derive(Default)]
pub(crate) struct Tuning {
    /// The growth that was set aside for each signature that has been met, or 0.
    met: Measurements,
    /// This episode has met a new signature. Triton's trials then repeat ops that are not new.
    has_met_new_work: bool,
    is_trial: bool,
    is_in_doubt: bool,
}

impl Tuning {
    /// Notes forward work that may try out kernels, and says whether it is a trial.
    pub fn meets(&mut self, signature: u64) -> bool {
        if self.met.get(signature).is_none() {
            self.met.merge(signature, 0, u64::max);
            self.has_met_new_work = true;
        }
        self.has_met_new_work
    }

    pub fn has_met_new_work(&self) -> bool {
        self.has_met_new_work
    }

    /// Whether the work in progress is a trial.
    pub fn is_trial(&self) -> bool {
        self.is_trial
    }

    pub fn set_trial(&mut self, is_trial: bool) {
        self.is_trial = is_trial;
    }

    /// A trial has taken far more than was expected, and is left out of the episode's trace.
    pub fn set_aside(&mut self, signature: u64, growth: u64) {
        self.met.merge(signature, growth, u64::max);
        self.doubt();
    }

    /// The episode's trace may say more or less than the next episode will need.
    pub fn doubt(&mut self) {
        self.is_in_doubt = true;
    }

    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    pub fn growth_set_aside(&self, signature: u64) -> Option<u64> {
        self.met.get(signature).filter(|&growth| growth > 0)
    }

    /// Returns whether its trace is in doubt.
    pub fn end_episode(&mut self) -> bool {
        (self.has_met_new_work, self.is_trial) = (false, false);
        std::mem::take(&mut self.is_in_doubt)
    }
}
