//! Turns a limit into bytes, and decides whether a step held it, overshot it or cannot hold it.
//!
//! A limit that cannot be met raises at the end of backward: by then the floor has been measured,
//! and the optimizer has not run.

use std::sync::Arc;

use lowtide_plan::{Effort, PlanError, Planner};
use lowtide_text::{Floor, Limit, LimitKind, Shortfall};
use lowtide_units::Bytes;

use crate::plans::MOST_FORWARDS;
use crate::report::FloorEvidence;
use crate::trace::Trace;

/// A report keeps this many iterations to work out its floor from.
const FLOOR_TRACES: usize = 3;

/// Where memory ran short, if it did, and what would do.
pub(crate) type Verdict = Result<Option<(Shortfall, Floor)>, PlanError>;

/// What is known of the present step.
#[derive(Default)]
struct Case {
    ceiling: Option<Bytes>,
    /// The peak since the last verdict.
    unjudged_peak: Bytes,
    /// It passed the limit in forward or backward, and only warned.
    has_overshot: bool,
    evidence: FloorEvidence,
    /// The floor that an error has named.
    floor: Option<Floor>,
}

/// Judges the steps of one budget.
pub(crate) struct Judge {
    limit: Limit,
    kind: LimitKind,
    /// The hundredths of the free memory that `"auto"` leaves. It grows when the device runs out,
    /// and shrinks when a step runs well inside it.
    auto_margin: Option<u64>,
    overshot_before: bool,
    /// The work after the last backward passed the limit, with temporaries of this size.
    update_temporaries: Option<Bytes>,
    case: Case,
}

impl Judge {
    pub fn new(limit: Limit, kind: LimitKind) -> Judge {
        let (auto_margin, overshot_before, update_temporaries, case) = Default::default();
        Judge { limit, kind, auto_margin, overshot_before, update_temporaries, case }
    }

    /// A step begins with `now` bytes in use, and `free` more.
    pub fn open(&mut self, now: Bytes, free: Bytes, first_margin: u64) {
        let offset = if self.kind == LimitKind::Extra { now } else { Bytes::ZERO };
        let ceiling = match self.limit {
            Limit::Bytes(bytes) => Some(offset + Bytes(bytes)),
            Limit::Auto => {
                Some(now + free / 100 * (100 - *self.auto_margin.get_or_insert(first_margin)))
            }
            Limit::Min => None,
        };
        let evidence = FloorEvidence { unfreeable: now, offset, ..FloorEvidence::default() };
        self.case = Case { ceiling, unjudged_peak: now, evidence, ..Case::default() };
    }

    /// Returns the evidence for the step's floor, and the floor itself if an error has named it.
    pub fn close(&mut self, has_succeeded: bool) -> (FloorEvidence, Option<Floor>) {
        let case = std::mem::take(&mut self.case);
        self.overshot_before = case.has_overshot && has_succeeded;
        (case.evidence, case.floor)
    }

    pub fn kind(&self) -> LimitKind {
        self.kind
    }

    /// The most bytes that may be in use, if there is a limit.
    pub fn ceiling(&self) -> Option<Bytes> {
        self.case.ceiling
    }

    pub fn is_passed_by(&self, bytes: Bytes) -> bool {
        self.ceiling().is_some_and(|ceiling| bytes > ceiling)
    }

    /// The ceiling, less what is left free for a checksum and for what differs from run to run.
    pub fn target(&self) -> Option<Bytes> {
        self.ceiling().map(|ceiling| ceiling.above(self.case.evidence.reserve))
    }

    /// `bytes` as a size of the limit's kind.
    pub fn shown(&self, bytes: Bytes) -> Bytes {
        bytes.above(self.case.evidence.offset)
    }

    pub fn has_overshot(&self) -> bool {
        self.case.has_overshot
    }

    pub fn revise_auto_margin(&mut self, revise: impl FnOnce(u64) -> u64) {
        self.auto_margin = self.auto_margin.map(revise);
    }

    /// See [`Judge::target`].
    pub fn set_reserve(&mut self, reserve: Bytes) {
        self.case.evidence.reserve = reserve;
    }

    pub fn note_peak(&mut self, bytes: Bytes) {
        self.case.unjudged_peak.raise_to(bytes);
    }

    pub fn note_unfreeable(&mut self, bytes: Bytes) {
        self.case.evidence.unfreeable.raise_to(bytes);
    }

    pub fn note_incomplete(&mut self) {
        self.case.evidence.is_incomplete = true;
    }

    pub fn note_iteration(&mut self, trace: Arc<Trace>) {
        let traces = &mut self.case.evidence.traces;
        traces.push(trace);
        traces.sort_by_cached_key(|trace| std::cmp::Reverse(trace.problem.lower_bound()));
        traces.truncate(FLOOR_TRACES);
    }

    /// The peak since the last verdict and the ceiling, if it passed that.
    pub fn take_overshoot(&mut self) -> Option<(Bytes, Bytes)> {
        let peak = std::mem::take(&mut self.case.unjudged_peak);
        self.ceiling().filter(|&ceiling| peak > ceiling).map(|ceiling| (peak, ceiling))
    }

    /// The work after a backward may change the weights, and so cannot be failed afterwards. If it
    /// overshot from `lasting` bytes, the next backward checks that the next update will fit.
    pub fn end_update(&mut self, lasting: Bytes) {
        if let Some((peak, _)) = self.take_overshoot() {
            self.update_temporaries = Some(peak.above(lasting));
        }
    }

    /// An update is coming, which will start from `lasting` bytes.
    pub fn judge_next_update(&mut self, lasting: Bytes) -> Verdict {
        self.update_temporaries.take().map_or(Ok(None), |it| self.judge_update(lasting + it))
    }

    /// An update is sure to take `need` bytes.
    pub fn judge_update(&mut self, need: Bytes) -> Verdict {
        if self.limit == Limit::Auto || !self.is_passed_by(need) {
            return Ok(None);
        }
        self.note_unfreeable(need);
        self.note_incomplete();
        self.fail(Shortfall::Update, self.case.evidence.floor()?)
    }

    /// The device itself has run out of memory.
    pub fn judge_out_of_memory(&mut self) -> Verdict {
        self.revise_auto_margin(|margin| margin + (100 - margin) / 5);
        self.note_incomplete();
        self.fail(Shortfall::Device, self.case.evidence.floor()?)
    }

    /// An overshoot is forgiven if a plan can avoid it next time, but not twice in a row. `trace` is
    /// of the iteration in progress; if it `is_in_doubt`, the next one may need less.
    pub fn judge(&mut self, trace: Option<&Trace>, is_in_doubt: bool, is_whole: bool) -> Verdict {
        let Some((peak, ceiling)) = self.take_overshoot() else { return Ok(None) };
        let can_hold = match trace.filter(|trace| !trace.traits.is_partial && !is_in_doubt) {
            _ if self.case.evidence.unfreeable > ceiling => false,
            Some(Trace { problem, .. }) => {
                Planner::new(problem, Effort::Quick).fits(ceiling, MOST_FORWARDS)?
            }
            None => true,
        };
        let is_repeated = std::mem::take(&mut self.overshot_before);
        if can_hold && !is_repeated {
            self.case.has_overshot = true;
            return Ok(None);
        }
        // Under "auto", a step that the device could run is no failure.
        if self.limit == Limit::Auto {
            self.revise_auto_margin(|margin| margin / 2);
            return Ok(None);
        }
        let mut evidence = self.case.evidence.clone();
        evidence.traces.extend(trace.cloned().map(Arc::new));
        evidence.is_incomplete |= !is_whole;
        let mut floor = evidence.floor()?;
        floor.bytes.raise_to(self.shown(if can_hold { peak } else { ceiling + Bytes(1) }));
        self.fail(Shortfall::Step, floor)
    }

    fn fail(&mut self, shortfall: Shortfall, floor: Floor) -> Verdict {
        self.case.floor = Some(floor);
        Ok(Some((shortfall, floor)))
    }
}
