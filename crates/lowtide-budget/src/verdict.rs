//! Turns a limit into bytes, and decides whether a step held it, overshot it or cannot hold it.
//!
//! A limit that cannot be met raises at the end of backward: by then the floor has been measured,
//! and the optimizer has not run.

use std::sync::Arc;

use lowtide_plan::{Effort, PlanError, Planner};
use lowtide_text::{Floor, Limit, LimitKind, Shortfall};
use lowtide_units::{Bytes, Digest};
use rustc_hash::FxHashSet;

use crate::aim::Aim;
use crate::device::DeviceProfile;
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
    /// The bytes in use when it began.
    start: Bytes,
    /// Under `"auto"`, all that the device had free then.
    room: Option<Bytes>,
    /// The most that the device could ever serve.
    capacity: Bytes,
    survives_refusals: bool,
    /// The peak since the last verdict.
    unjudged_peak: Bytes,
    /// The iterations that passed the limit, and only warned.
    overshot: Vec<Digest>,
    evidence: FloorEvidence,
    /// The floor that an error has named.
    floor: Option<Floor>,
}

/// Judges the steps of one budget.
pub(crate) struct Judge {
    limit: Limit,
    kind: LimitKind,
    aim: Aim,
    /// The iterations that have overshot since the last step in which none did.
    overshot_before: FxHashSet<Digest>,
    /// The work after the last backward passed the limit, with temporaries of this size.
    update_temporaries: Option<Bytes>,
    case: Case,
}

impl Judge {
    pub fn new(limit: Limit, kind: LimitKind) -> Judge {
        let (aim, overshot_before, update_temporaries, case) = Default::default();
        Judge { limit, kind, aim, overshot_before, update_temporaries, case }
    }

    /// A step begins with `now` bytes in use, and `free` more. Only `"auto"` needs that exactly.
    /// What is `offloaded` passes through the device, so it takes a margin as free memory does.
    pub fn open(&mut self, now: Bytes, (free, offloaded): (Bytes, Bytes), device: &DeviceProfile) {
        let offset = if self.kind == LimitKind::Extra { now } else { Bytes::ZERO };
        let exposed = free.saturating_add(offloaded.min(now));
        let less = |margin: u64| Some(now + free - exposed / 100 * margin);
        let (usual, most) = match self.limit {
            Limit::Bytes(bytes) => (Some(offset + Bytes(bytes)), Some(offset + Bytes(bytes))),
            Limit::Auto => (less(device.margin), less(device.margin / 2)),
            Limit::Min => (None, None),
        };
        self.aim.open(now, usual, most);
        // The rest of the margin is used only where a refusal cannot end the step.
        let takes_all = self.limit == Limit::Auto && device.survives_refusals;
        let ceiling = if takes_all { less(0) } else { most };
        let room = (self.limit == Limit::Auto).then_some(free);
        let evidence = FloorEvidence { unfreeable: now, offset, ..FloorEvidence::default() };
        self.case = Case {
            ceiling,
            start: now,
            room,
            capacity: now.saturating_add(free),
            survives_refusals: device.survives_refusals,
            unjudged_peak: now,
            evidence,
            ..Case::default()
        };
    }

    /// So many bytes have left the device in this step, which now takes a `margin` of them too.
    pub fn note_offloaded(&mut self, bytes: Bytes, margin: u64) {
        if self.limit == Limit::Auto {
            let least = self.case.capacity - self.case.capacity / 100 * margin;
            self.aim.lower(bytes / 100 * margin, least);
        }
    }

    /// Returns the evidence for the step's floor, and the floor itself if an error has named it.
    pub fn close(&mut self, has_succeeded: bool) -> (FloorEvidence, Option<Floor>) {
        let case = std::mem::take(&mut self.case);
        if case.overshot.is_empty() || !has_succeeded {
            self.overshot_before.clear();
        } else {
            self.overshot_before.extend(case.overshot);
        }
        (case.evidence, case.floor)
    }

    pub fn limit(&self) -> Limit {
        self.limit
    }

    /// The bytes in use when the step began.
    pub fn start(&self) -> Bytes {
        self.case.start
    }

    /// By how much the peak since the last verdict has passed the limit.
    pub fn overshoot(&self) -> Bytes {
        self.ceiling().map_or(Bytes::ZERO, |ceiling| self.case.unjudged_peak.above(ceiling))
    }

    /// What the limit does not count.
    pub fn offset(&self) -> Bytes {
        self.case.evidence.offset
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

    /// The most bytes that the step means to use. It passes that rather than thrash.
    pub fn level(&self) -> Option<Bytes> {
        self.aim.level()
    }

    pub fn aim(&mut self) -> &mut Aim {
        &mut self.aim
    }

    /// Whether the step may go above its [level](Judge::level).
    pub fn has_leeway(&self) -> bool {
        self.level() < self.ceiling()
    }

    /// The level, less what is left free for a checksum and for what differs from run to run.
    pub fn target(&self) -> Option<Bytes> {
        self.level().map(|level| level.above(self.case.evidence.reserve))
    }

    /// The ceiling, less the same.
    pub fn utmost(&self) -> Option<Bytes> {
        self.ceiling().map(|ceiling| ceiling.above(self.case.evidence.reserve))
    }

    /// The most that the device could ever serve, as far as is known.
    pub fn capacity(&self) -> Bytes {
        self.case.capacity
    }

    /// Under `"auto"`, all that the device had free when the step began.
    pub fn room(&self) -> Option<Bytes> {
        self.case.room
    }

    /// Whether what cannot be freed has taken so much that the device could not hold it twice.
    pub fn is_tight(&self) -> bool {
        self.is_past_halfway(self.case.evidence.unfreeable)
    }

    fn is_past_halfway(&self, bytes: Bytes) -> bool {
        self.case.room.is_some_and(|room| bytes > self.case.start + room / 2)
    }

    /// With `now` bytes in use, the room to set aside for checksums, if any. Under a limit of the
    /// user's it would count as part of the step.
    pub fn spare(&self, now: Bytes) -> Option<Bytes> {
        self.is_past_halfway(now).then_some(self.case.evidence.reserve)
    }

    /// The limit to report for a step with this `peak`. That of `"auto"` is never passed: whatever
    /// the device has served was within it.
    pub fn reported_limit(&self, peak: Bytes) -> Option<Bytes> {
        let limit = match self.limit {
            Limit::Auto => self.level().map(|level| level.max(peak)),
            _ => self.ceiling(),
        };
        limit.map(|limit| self.shown(limit))
    }

    /// `bytes` as a size of the limit's kind.
    pub fn shown(&self, bytes: Bytes) -> Bytes {
        bytes.above(self.case.evidence.offset)
    }

    pub fn has_overshot(&self) -> bool {
        !self.case.overshot.is_empty()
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
        self.aim.note_failure(self.limit == Limit::Auto && !self.case.survives_refusals);
        self.note_incomplete();
        self.fail(Shortfall::Device, self.case.evidence.floor()?)
    }

    /// An overshoot is forgiven if a plan can avoid it next time, but not twice in a row at the same
    /// shapes. `trace` is of the iteration in progress; if it `is_in_doubt`, the next may need less.
    pub fn judge(&mut self, trace: Option<&Trace>, is_in_doubt: bool, is_whole: bool) -> Verdict {
        let Some((peak, ceiling)) = self.take_overshoot() else { return Ok(None) };
        // Under "auto", a step that the device could run is no failure.
        if self.limit == Limit::Auto {
            return Ok(None);
        }
        let can_hold = match trace.filter(|trace| !trace.traits.is_partial && !is_in_doubt) {
            _ if self.case.evidence.unfreeable > ceiling => false,
            Some(Trace { problem, .. }) => {
                Planner::new(problem, Effort::Quick).fits(ceiling, MOST_FORWARDS)?
            }
            None => true,
        };
        let shapes = trace.map_or_else(Digest::default, |trace| trace.digest);
        if can_hold && !self.overshot_before.remove(&shapes) {
            self.case.overshot.push(shapes);
            return Ok(None);
        }
        let mut evidence = self.case.evidence.clone();
        evidence.traces.extend(trace.cloned().map(Arc::new));
        evidence.is_incomplete |= !is_whole;
        let mut floor = evidence.floor()?;
        floor.bytes.raise_to(self.shown(if can_hold { peak } else { ceiling + Bytes(1) }));
        self.fail(Shortfall::Step, floor)
    }

    /// Takes back the last verdict, since the next iteration will be run another way.
    pub fn forgive(&mut self) {
        self.case.floor = None;
        self.case.overshot.push(Digest::default());
        self.case.evidence = FloorEvidence {
            unfreeable: self.case.start,
            is_incomplete: true,
            traces: Vec::new(),
            ..self.case.evidence
        };
    }

    /// The floor with matrix products tiled too, if the step has any that would lower it. `trace`
    /// is of the iteration in progress.
    pub fn inexact_floor(&self, trace: Option<&Trace>) -> Result<Option<Floor>, PlanError> {
        let mut evidence = self.case.evidence.clone();
        evidence.traces.extend(trace.cloned().map(Arc::new));
        let Some(evidence) = evidence.without_whole_products() else { return Ok(None) };
        let floor = evidence.floor()?;
        Ok(self.case.floor.is_none_or(|exact| floor.bytes < exact.bytes).then_some(floor))
    }

    fn fail(&mut self, shortfall: Shortfall, floor: Floor) -> Verdict {
        self.case.floor = Some(floor);
        Ok(Some((shortfall, floor)))
    }
}
