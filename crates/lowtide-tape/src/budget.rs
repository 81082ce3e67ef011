//! What a budget carries from step to step, and what it reports after each.

use std::sync::{Arc, OnceLock};

use lowtide_plan::{Effort, frontier, lowest};
use lowtide_text::{Choice, Counting, Floor, Holder, Limit, LimitKind, StepSummary};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::backend::{DeviceTag, Site};
use crate::coast::Slack;
use crate::episode::Trace;
use crate::plans::{FRUGAL_FORWARDS, Plans};
use crate::tuning::Tuning;
use lowtide_ops::Speeds;

/// The floor is the least limit at which a plan runs at most this many extra forwards.
const FLOOR_FORWARDS: u64 = 16;
/// Measurements are forgotten when there are this many, as with ever new shapes.
const MOST_MEASUREMENTS: usize = 1 << 16;

/// What the tape needs to know about the budget's device.
#[derive(Clone, Debug)]
pub struct DeviceProfile {
    /// As in `cuda:0`.
    pub name: String,
    /// Matches the tags of the storages on it.
    pub tag: DeviceTag,
    /// What its meter sees.
    pub counting: Counting,
    /// How fast it is; `None` if a host timer measures its ops.
    pub speeds: Option<Speeds>,
    /// How much the same work may differ from run to run, through rounding in the allocator.
    pub jitter: u64,
    /// What a matrix product may borrow besides its results.
    pub workspace: u64,
    /// A checksum borrows up to one part in this many of what it reads; `None` if it needs none.
    pub checksum_share: Option<u64>,
    /// Smaller values are not worth a checksum.
    pub smallest_drop: u64,
    /// The hundredths of its free memory that `"auto"` leaves for fragmentation, to begin with.
    pub margin: u64,
}

impl DeviceProfile {
    /// Whether each op has finished when its call returns.
    pub fn is_synchronous(&self) -> bool {
        self.speeds.is_none()
    }
}

/// What has been measured, by signature.
#[derive(Default)]
pub(crate) struct Measurements(FxHashMap<u64, u64>);

impl Measurements {
    pub fn get(&self, signature: u64) -> Option<u64> {
        self.0.get(&signature).copied()
    }

    /// Combines `new` with what was known, and returns the result.
    pub fn merge(&mut self, signature: u64, new: u64, combine: fn(u64, u64) -> u64) -> u64 {
        if self.0.len() >= MOST_MEASUREMENTS {
            self.0.clear();
        }
        *self.0.entry(signature).and_modify(|old| *old = combine(*old, new)).or_insert(new)
    }
}

/// A limit, and what has been learned under it.
pub struct Budget {
    pub(crate) limit: Limit,
    pub(crate) kind: LimitKind,
    pub(crate) is_lossy: bool,
    pub(crate) growths: Measurements,
    pub(crate) costs: Measurements,
    pub(crate) plans: Plans,
    pub(crate) slack: Slack,
    pub(crate) tuning: Tuning,
    /// The most that one op has returned.
    pub(crate) largest_result: u64,
    /// Some recorded op has been [thread-bound](crate::Intent::is_thread_bound). This is never
    /// reset, or backward's own kernels would be chosen again on another thread.
    pub(crate) is_thread_bound: bool,
    /// Some backward could not stay on this thread.
    pub(crate) keeps_searched: bool,
    /// What made up the peak of the last block that was recorded.
    pub(crate) holders: Vec<Holder>,
    pub(crate) distrusted: FxHashSet<Site>,
    /// The last episode had to drop something.
    pub(crate) was_pressed: bool,
    /// The last block passed the limit in forward or backward, and only warned.
    pub(crate) overshot: bool,
    /// The work after the last backward passed the limit, with temporaries of this size.
    pub(crate) update_temporaries: Option<u64>,
    /// See [`DeviceProfile::margin`]. It grows when the device refuses, and shrinks when a step
    /// runs well inside it.
    pub(crate) auto_margin: Option<u64>,
}

impl Budget {
    /// A budget that has seen no step.
    pub fn new(limit: Limit, kind: LimitKind) -> Budget {
        Budget {
            limit,
            kind,
            is_lossy: false,
            growths: Measurements::default(),
            costs: Measurements::default(),
            plans: Plans::default(),
            slack: Slack::default(),
            tuning: Tuning::default(),
            largest_result: 0,
            is_thread_bound: false,
            keeps_searched: false,
            holders: Vec::new(),
            distrusted: FxHashSet::default(),
            was_pressed: false,
            overshot: false,
            update_temporaries: None,
            auto_margin: None,
        }
    }

    /// Whether saved values may be stored as FP8.
    pub fn lossy(self, is_lossy: bool) -> Budget {
        Budget { is_lossy, ..self }
    }

    /// Changes the [`DeviceProfile::margin`] that `"auto"` has come to use.
    pub fn revise_margin(&mut self, revise: impl FnOnce(u64) -> u64) {
        self.auto_margin = self.auto_margin.map(revise);
    }

    /// The most bytes that may be in use, if `now` are and the device has `free` more.
    pub(crate) fn ceiling(&mut self, device: &DeviceProfile, now: u64, free: u64) -> Option<u64> {
        match (self.limit, self.kind) {
            (Limit::Bytes(bytes), LimitKind::Total) => Some(bytes),
            (Limit::Bytes(bytes), LimitKind::Extra) => Some(now + bytes),
            (Limit::Auto, _) => {
                Some(now + free / 100 * (100 - *self.auto_margin.get_or_insert(device.margin)))
            }
            (Limit::Min, _) => None,
        }
    }
}

/// What the least workable limit can be worked out from. That takes planning, so it is put off.
#[derive(Clone, Default)]
pub(crate) struct FloorEvidence {
    /// The most demanding episodes.
    pub traces: Vec<Arc<Trace>>,
    /// The most that was in use and could not have been dropped.
    pub undroppable: u64,
    /// Part of the step did not run.
    pub incomplete: bool,
    /// Subtracted to give a size of the limit's kind.
    pub offset: u64,
    /// What a block leaves free below its limit.
    pub margin: u64,
}

impl FloorEvidence {
    pub fn floor(&self) -> Floor {
        let whole = self.traces.iter().filter(|trace| !trace.partial);
        let planned = whole.filter_map(|trace| {
            let peak = lowest(&trace.problem, FLOOR_FORWARDS, Effort::Quick)?.outcome.peak;
            // Costs are measured, so another run plans a little differently.
            Some(peak + peak.saturating_sub(trace.start) / 200)
        });
        let is_unplanned = |it: &Arc<Trace>| it.partial || it.problem.is_too_long_to_search();
        let is_lower_bound = self.incomplete || self.traces.iter().any(is_unplanned);
        let bytes = match is_lower_bound {
            true => self.undroppable,
            false => planned.fold(self.undroppable, u64::max) + self.margin,
        };
        Floor { bytes: bytes.saturating_sub(self.offset), is_lower_bound }
    }
}

/// The outcome of one block.
pub struct Report {
    /// Everything but the floor.
    pub summary: StepSummary,
    pub(crate) evidence: FloorEvidence,
    pub(crate) floor: OnceLock<Floor>,
    /// The cost of the recorded ops of all episodes, and of the whole plain step.
    pub(crate) forward_cost: u64,
    pub(crate) plain_cost: u64,
    pub(crate) recording_cost: u64,
}

impl Report {
    /// The predicted slowdown at limits from the plain peak down. Empty if no episode was whole.
    pub fn tradeoff(&self) -> Vec<Choice> {
        const POINTS: u64 = 12;
        let evidence = &self.evidence;
        let Some(trace) = evidence.traces.iter().find(|trace| !trace.partial) else {
            return Vec::new();
        };
        // The most demanding episode stands for all in the block.
        let episodes = self.forward_cost as f64 / trace.forward_cost.max(1) as f64;
        let choice = |outcome: lowtide_plan::Outcome| {
            let peak = outcome.peak.max(evidence.undroppable);
            let limit = peak + peak.saturating_sub(trace.start) / 1000 + evidence.margin;
            Choice {
                limit: limit.saturating_sub(evidence.offset),
                peak: peak.saturating_sub(evidence.offset),
                slowdown: (episodes * outcome.cost as f64 + self.recording_cost as f64)
                    / self.plain_cost.max(1) as f64,
            }
        };
        let outcomes = frontier(&trace.problem, FRUGAL_FORWARDS, POINTS, Effort::Normal);
        let mut choices: Vec<_> = outcomes.into_iter().map(choice).collect();
        choices.dedup_by_key(|choice| choice.peak);
        choices
    }

    /// The least limit that could work. The first call plans.
    pub fn floor(&self) -> Floor {
        *self.floor.get_or_init(|| {
            let floor = self.evidence.floor();
            Floor { bytes: floor.bytes.min(self.summary.peak), ..floor }
        })
    }
}
