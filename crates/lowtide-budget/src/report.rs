//! What a step reports: its totals, its floor, and what other limits would cost.

use std::sync::{Arc, OnceLock};

use lowtide_plan::{Effort, PlanError, Planner, Solution};
use lowtide_text::{Choice, Floor, StepSummary};
use lowtide_units::{Bytes, Nanos};

use crate::host::HostWork;
use crate::moment::Moment;
use crate::plans::{MIN_FORWARDS, faster_without_bits};
use crate::trace::Trace;

/// The floor is the least limit at which a plan runs at most this many extra forwards.
const FLOOR_FORWARDS: u64 = 16;

/// What the least workable limit can be worked out from. That takes planning, so it is put off.
#[derive(Clone, Default)]
pub(crate) struct FloorEvidence {
    /// The most demanding iterations.
    pub traces: Vec<Arc<Trace>>,
    /// The most that was in use and could not have been freed.
    pub unfreeable: Bytes,
    /// Part of the step did not run.
    pub is_incomplete: bool,
    /// Subtracted to give a size of the limit's kind.
    pub offset: Bytes,
    /// What a step leaves free below its limit.
    pub reserve: Bytes,
}

impl FloorEvidence {
    pub fn floor(&self) -> Result<Floor, PlanError> {
        let is_whole = !self.is_incomplete && self.traces.iter().all(|it| !it.traits.is_partial);
        let problems: Vec<_> = self.traces.iter().map(|trace| &trace.problem).collect();
        let found = if is_whole { Planner::floor(&problems, FLOOR_FORWARDS)? } else { None };
        let bytes = found.map_or(self.unfreeable, |it| it.max(self.unfreeable) + self.reserve);
        Ok(Floor { bytes: bytes.above(self.offset), is_lower_bound: found.is_none() })
    }

    /// What would have been measured if no product had been made whole. `None` if none was.
    pub fn without_whole_products(&self) -> Option<FloorEvidence> {
        let busiest =
            |traces: &[Arc<Trace>]| traces.iter().map(|it| it.problem.lower_bound()).max();
        self.traces.iter().find(|trace| !trace.inexact_savings.is_empty())?;
        let lowered = self.traces.iter().map(|trace| {
            let mut trace = Trace::clone(trace);
            for &(event, saving) in &trace.inexact_savings {
                // The smallest tiles of some losses are larger than was allowed for.
                let saving = saving - saving / 32;
                let event = &mut trace.problem.events[event];
                (event.idle, event.busy) = (event.idle.above(saving), event.busy.above(saving));
                event.busy.raise_to(trace.start);
            }
            Arc::new(trace)
        });
        let traces: Vec<_> = lowered.collect();
        // Whatever was busier than the iterations stays so.
        let is_in_iteration = Some(self.unfreeable) <= busiest(&self.traces);
        let unfreeable = busiest(&traces).filter(|_| is_in_iteration).unwrap_or(self.unfreeable);
        Some(FloorEvidence { traces, unfreeable, ..*self })
    }
}

/// Where a step's time went.
#[derive(Clone, Copy, Default)]
pub(crate) struct Costs {
    /// The recorded ops of all its iterations.
    pub forward: Nanos,
    /// The kernels that lowtide has added.
    pub kernels: Nanos,
    pub host: HostWork,
    /// For transfers.
    pub waits: Nanos,
    /// The whole plain step or, on an accelerator, its kernels.
    pub plain: Nanos,
    /// On an accelerator, what the host takes for the plain step.
    pub plain_host: Option<Nanos>,
    /// A plan's transfers would go to files, and not to host memory.
    pub moves_to_disk: bool,
}

impl Costs {
    /// The share of the plain step's time that is added by these `kernels`, and by so much time on
    /// the `host`. An accelerator works beside its host, so a step takes the longer of their times.
    pub fn slowdown(&self, kernels: Nanos, host: Nanos) -> f64 {
        let Some(plain_host) = self.plain_host else {
            return (kernels + self.waits + host).share_of(self.plain);
        };
        let plain = self.plain.max(plain_host);
        (self.plain + kernels + self.waits).max(plain_host + host).above(plain).share_of(plain)
    }

    pub fn on_host(&self, work: HostWork) -> Nanos {
        work.nanos(self.plain_host.is_none())
    }
}

/// The outcome of one step.
pub struct Report {
    /// Everything but the floor and the holders.
    pub summary: StepSummary,
    /// What made up the peak.
    pub peak: Moment,
    evidence: FloorEvidence,
    floor: OnceLock<Floor>,
    costs: Costs,
}

impl Report {
    /// `floor`: the one that an error has named.
    pub(crate) fn new(
        (summary, peak): (StepSummary, Moment),
        evidence: FloorEvidence,
        floor: Option<Floor>,
        costs: Costs,
    ) -> Report {
        let floor = floor.map_or_else(OnceLock::new, OnceLock::from);
        Report { summary, peak, evidence, floor, costs }
    }

    /// The predicted slowdown at limits from the plain peak down. Empty if no iteration was whole.
    pub fn tradeoff(&self) -> Result<Vec<Choice>, PlanError> {
        const POINTS: u64 = 12;
        let (evidence, costs) = (&self.evidence, self.costs);
        let Some(trace) = evidence.traces.iter().find(|trace| !trace.traits.is_partial) else {
            return Ok(Vec::new());
        };
        // The most demanding iteration stands for all in the step.
        let iterations = costs.forward.share_of(trace.forward_cost);
        let in_all = |one: Nanos| Nanos((one.0 as f64 * iterations) as u64);
        let recording = costs.on_host(HostWork { events: costs.host.events, ..HostWork::NONE });
        let choice = |Solution { outcome, limit, plan, .. }| {
            let on_host = costs.on_host(HostWork::of(&trace.problem, &plan)).min(outcome.delay);
            let limit = evidence.unfreeable.max(limit);
            // A step that frees tensors on an accelerator also holds pages of checksums.
            let share = if trace.traits.is_queued { 200 } else { 1000 };
            let limit = limit + limit.above(trace.start) / share + evidence.reserve;
            let mut offloaded = self.summary.offloading.held;
            let tier = if costs.moves_to_disk { &mut offloaded.disk } else { &mut offloaded.host };
            *tier = tier.above(trace.moved) + outcome.host_peak;
            Choice {
                limit: limit.above(evidence.offset),
                peak: outcome.peak.max(evidence.unfreeable).above(evidence.offset),
                slowdown: costs
                    .slowdown(in_all(outcome.delay - on_host), in_all(on_host) + recording),
                offloaded,
            }
        };
        let mut found =
            Planner::new(&trace.problem, Effort::Normal).frontier(MIN_FORWARDS, POINTS)?;
        for solution in &mut found {
            if let Some(faster) =
                faster_without_bits(trace, Effort::Normal, solution.limit, solution)?
            {
                *solution = faster;
            }
        }
        Solution::keep_best(&mut found);
        let mut choices: Vec<_> = found.into_iter().map(choice).collect();
        choices.dedup_by_key(|choice| choice.peak);
        // The planner adds up the host's time and the device's, so its order may not be that of steps.
        choices.reverse();
        choices.dedup_by(|higher, lower| higher.slowdown > lower.slowdown);
        choices.reverse();
        Ok(choices)
    }

    /// The least limit that could work. The first call plans.
    pub fn floor(&self) -> Result<Floor, PlanError> {
        if let Some(&floor) = self.floor.get() {
            return Ok(floor);
        }
        let floor = self.evidence.floor()?;
        // The peak itself may be too low a limit, since it leaves no reserve.
        let StepSummary { limit, peak, plain_peak, .. } = self.summary;
        let held = limit.filter(|&limit| peak < limit).unwrap_or(Bytes::MAX);
        let bytes = floor.bytes.min(held).min(peak.max(plain_peak) + self.evidence.reserve);
        Ok(*self.floor.get_or_init(|| Floor { bytes, ..floor }))
    }
}
