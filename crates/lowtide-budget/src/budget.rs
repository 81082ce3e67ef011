//! What a budget carries from step to step.

use lowtide_tape::Site;
use lowtide_text::{Limit, LimitKind};
use lowtide_units::{Bytes, Nanos};
use rustc_hash::FxHashSet;

use crate::autotuning::Autotuning;
use crate::lean::Reliance;
use crate::meter::{Measurements, Underestimates};
use crate::moment::Moment;
use crate::passthrough::Slack;
use crate::pinning::Pinning;
use crate::plans::Plans;
use crate::tiling::Lessons;
use crate::verdict::Judge;

const STEPS_OF_A_SQUEEZE: u64 = 64;

/// A limit, and what has been learned under it.
pub struct Budget {
    pub(crate) judge: Judge,
    pub(crate) precision: Precision,
    pub(crate) learned: Learned,
}

/// What a budget may change of its steps' bits. By default, nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Precision {
    /// Saved values may be stored as FP8.
    pub is_lossy: bool,
    /// Matrix products and sums may be tiled.
    pub is_inexact: bool,
}

#[derive(Default)]
pub(crate) struct Learned {
    pub growths: Measurements<Bytes>,
    pub underestimates: Underestimates,
    /// For each event at which the device has refused a request, what could be kept through it.
    pub squeezes: Measurements<Bytes>,
    steps: u64,
    pub costs: Measurements<Nanos>,
    pub plans: Plans,
    pub pinning: Pinning,
    pub slack: Slack,
    pub reliance: Reliance,
    pub autotuning: Autotuning,
    pub tiling: Lessons,
    pub offloading: crate::offloading::Lessons,
    /// Sites that failed to replay.
    pub distrusted: FxHashSet<Site>,
    /// The most that one op has returned.
    pub largest_result: Bytes,
    /// Some recorded op is sure to choose the same kernel again only on its own thread. This is
    /// never reset, or backward's own kernels would be chosen again on another thread.
    pub is_thread_bound: bool,
    /// Some backward could not stay on this thread.
    pub keeps_autotuned: bool,
    /// The last iteration had to free something.
    pub was_under_pressure: bool,
    /// The peak of the last step that was recorded.
    pub peak: Moment,
}

impl Learned {
    pub fn begin_step(&mut self) {
        self.steps += 1;
        // Whatever made the device refuse may have gone, and finding out costs one refusal.
        if self.steps.is_multiple_of(STEPS_OF_A_SQUEEZE) {
            self.squeezes = Measurements::default();
        }
    }
}

impl Budget {
    /// A budget that has seen no step.
    pub fn new(limit: Limit, kind: LimitKind, precision: Precision) -> Budget {
        Budget { judge: Judge::new(limit, kind), precision, learned: Learned::default() }
    }
}
