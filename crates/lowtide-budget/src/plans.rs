//! Remembers recent iterations, and plans for one when it, or a slightly smaller one, comes again.
//!
//! A plan that fits some sizes fits all smaller ones. So lengths that change at every step settle
//! into a ladder of remembered iterations, each of which serves those a little below it.

use std::borrow::Cow;
use std::sync::Arc;

use lowtide_plan::{Effort, Form, PlanError, Planner, Problem, Solution};
use lowtide_units::Bytes;

use crate::host::HostWork;
use crate::lean;
use crate::trace::{CachedPlan, Signature, Trace};

/// `"min"` may run this many extra forwards.
pub(crate) const MIN_FORWARDS: u64 = 3;
/// No plan, and no cautious step, runs more extra forwards than this.
pub(crate) const MOST_FORWARDS: u64 = 64;
const MOST_REMEMBERED: usize = 48;
/// The remembered iterations have at most this many fixed events between them, unless there is only one.
const MOST_EVENTS: usize = 400_000;
/// Planning stops after this many iterations in a row began alike and then went their own ways.
const MOST_SURPRISES: u32 = 2;
/// A plan serves iterations that are smaller by up to one part in this many.
const RUNG: u64 = 12;
/// A quick plan is polished once it has been asked for this often with the very same sizes, or
/// [`RUNG`] times as often with smaller ones.
const USES_BEFORE_POLISH: u64 = 2;
/// A plan without bits is tried if the host spends one part in this many of the delay on them.
const BITS_SHARE: u64 = 16;

struct Solved {
    /// What the iteration was allowed above its start.
    room: Option<Bytes>,
    /// `None` if there is no plan for this room.
    solution: Option<Arc<Solution>>,
    needless_records: Arc<[bool]>,
    effort: Effort,
    /// It may be a plan for the problem without its moves, which is no start for polishing.
    has_compared: bool,
    /// It is a plan for the problem [`without_bits`].
    forgoes_bits: bool,
}

struct Remembered {
    trace: Arc<Trace>,
    surprises: u32,
    demand: u64,
    solved: Option<Solved>,
}

impl Remembered {
    fn new(trace: Arc<Trace>, surprises: u32) -> Remembered {
        Remembered { trace, surprises, demand: 0, solved: None }
    }

    /// A first iteration's times include page faults and the building of kernels, so a plan is
    /// polished with those of the iteration that ran `again`. An accelerator's costs are not timed.
    fn revise_costs(&mut self, again: &Trace) {
        let ops = |trace: &Trace| trace.problem.graph.ops().len();
        let is_same = self.trace.digest == again.digest && ops(&self.trace) == ops(again);
        let is_rough = self.solved.as_ref().is_some_and(|it| it.effort == Effort::Quick);
        if is_same && is_rough && again.forward_cost < self.trace.forward_cost {
            let trace = Arc::make_mut(&mut self.trace);
            trace.problem.graph.lower_costs(&again.problem.graph);
            trace.forward_cost = again.forward_cost;
        }
    }

    /// Whether the search failed, and `again` measures the same iteration as no easier.
    fn has_no_plan_for(&self, again: &Trace) -> bool {
        let rise = |trace: &Trace| trace.problem.lower_bound().above(trace.start);
        let has_failed = self.solved.as_ref().is_some_and(|solved| solved.solution.is_none());
        has_failed && rise(again) >= rise(&self.trace)
    }
}

/// Most recently used last.
#[derive(Default)]
pub(crate) struct Plans {
    iterations: Vec<Remembered>,
}

impl Plans {
    /// What is known of an iteration that begins with `opening`, at `start` bytes, with `room` above.
    /// A plan that moves values off the device has to leave some of that `for_moves`.
    pub fn find(
        &mut self,
        opening: Signature,
        start: Bytes,
        (room, for_moves): (Option<Bytes>, Bytes),
    ) -> Result<Option<CachedPlan>, PlanError> {
        let Some(index) = self.nearest(opening, start) else { return Ok(None) };
        self.iterations[index..].rotate_left(1);
        let Some(known) = self.iterations.last_mut() else { return Ok(None) };
        let (trace, size) = (known.trace.clone(), known.trace.fixed[0].signature.size);
        // A much larger iteration still bounds what each op will allocate.
        if size - opening.size > size / RUNG || known.surprises >= MOST_SURPRISES {
            return Ok(Some(CachedPlan {
                trace,
                solution: None,
                needless_records: Arc::default(),
            }));
        }
        known.demand += if size == opening.size { RUNG } else { 1 };
        let effort =
            if known.demand >= RUNG * USES_BEFORE_POLISH { Effort::Normal } else { Effort::Quick };
        let old = known.solved.as_ref().filter(|solved| solved.suits(trace.start, room));
        if old.is_none_or(|old| old.effort < effort) {
            let solved = Solved::new(&trace, (room, for_moves), effort, old);
            if let Err(PlanError::Rejected(_)) = solved {
                // The iteration goes on without a plan.
                known.surprises = MOST_SURPRISES;
            }
            known.solved = Some(solved?);
        }
        let solved =
            known.solved.as_ref().map(|it| (it.solution.clone(), it.needless_records.clone()));
        let (solution, needless_records) = solved.unwrap_or_default();
        Ok(Some(CachedPlan { trace, solution, needless_records }))
    }

    /// `followed`: the trace of a plan that served to the end and needed no correction.
    pub fn remember(&mut self, trace: Arc<Trace>, followed: Option<&Trace>) {
        let Some(first) = trace.fixed.first().filter(|_| !trace.traits.is_partial) else {
            return;
        };
        let starts_alike = |other: &Trace| trace.starts_like(other.start);
        if let Some(followed) = followed.filter(|it| starts_alike(it)) {
            let known = self.iterations.iter_mut().find(|it| std::ptr::eq(&*it.trace, followed));
            known.into_iter().for_each(|known| known.revise_costs(&trace));
            return;
        }
        let is_same = |known: &Remembered| {
            known.trace.fixed[0].signature == first.signature && starts_alike(&known.trace)
        };
        let old = self.iterations.iter().position(is_same).map(|it| self.iterations.remove(it));
        self.iterations.push(match old {
            Some(old) if old.trace.digest != trace.digest => {
                Remembered::new(trace, old.surprises + 1)
            }
            // A search that finds nothing is the longest kind, and is not repeated at every step.
            Some(old) if old.has_no_plan_for(&trace) => Remembered { trace, surprises: 0, ..old },
            _ => Remembered::new(trace, 0),
        });
        let events = |iterations: &[Remembered]| {
            iterations.iter().map(|it| it.trace.fixed.len()).sum::<usize>()
        };
        while self.iterations.len() > MOST_REMEMBERED
            || (self.iterations.len() > 1 && events(&self.iterations) > MOST_EVENTS)
        {
            self.iterations.remove(0);
        }
    }

    /// The next iteration like `trace` is to be measured afresh.
    pub fn forget(&mut self, trace: &Arc<Trace>) {
        self.iterations.retain(|known| !Arc::ptr_eq(&known.trace, trace));
    }

    /// Among the iterations that begin alike and are no smaller: one on the next rung, the nearest
    /// in its start, or else the smallest.
    fn nearest(&self, opening: Signature, start: Bytes) -> Option<usize> {
        let traces = self.iterations.iter().map(|known| &known.trace).enumerate();
        let covering = traces.filter(|(_, trace)| trace.fixed[0].signature.covers(opening));
        let distance = |trace: &Trace| {
            let (size, scale) =
                (trace.fixed[0].signature.size, trace.problem.events[0].busy.0.max(1));
            let is_near = size - opening.size <= size / RUNG;
            let starts_apart = 20 * trace.start.abs_diff(start).0 / scale;
            (!is_near, if is_near { starts_apart } else { 0 }, size, trace.start.abs_diff(start))
        };
        covering.min_by_key(|(_, trace)| distance(trace)).map(|(index, _)| index)
    }
}

/// The faster of a plan that may move values, which takes room `for_moves`, and one that may not.
fn with_or_without_moves(
    problem: &Problem,
    effort: Effort,
    limit: Bytes,
    for_moves: Bytes,
) -> Result<Option<Solution>, PlanError> {
    let mut staying = problem.clone();
    staying.storables.retain(|it| it.form.is_on_device());
    let without = Planner::new(&staying, effort).within(limit, MOST_FORWARDS)?;
    let with = Planner::new(problem, effort).within(limit.above(for_moves), MOST_FORWARDS)?;
    Ok(without.into_iter().chain(with).min_by_key(|it| it.outcome.delay))
}

/// The planner takes every mask that could be bits to come back by way of them. But an accelerator's
/// dropout makes its mask again with its result, and packing takes many launches.
fn without_bits(problem: &Problem) -> Problem {
    let mut problem = problem.clone();
    problem.storables.retain(|it| it.form != Form::Bits);
    problem
}

/// Such a plan, if it is faster than `rival`.
pub(crate) fn faster_without_bits(
    trace: &Trace,
    effort: Effort,
    limit: Bytes,
    rival: &Solution,
) -> Result<Option<Solution>, PlanError> {
    let conversions = HostWork::of(&trace.problem, &rival.plan).conversions;
    let on_bits = HostWork { conversions, ..HostWork::NONE }.nanos(!trace.traits.is_queued);
    if on_bits * BITS_SHARE <= rival.outcome.delay {
        return Ok(None);
    }
    let found = Planner::new(&without_bits(&trace.problem), effort).within(limit, MOST_FORWARDS)?;
    Ok(found.filter(|it| it.outcome.delay < rival.outcome.delay))
}

impl Solved {
    fn new(
        trace: &Trace,
        (room, for_moves): (Option<Bytes>, Bytes),
        effort: Effort,
        old: Option<&Solved>,
    ) -> Result<Solved, PlanError> {
        let mut forgoes_bits = old.is_some_and(|old| old.forgoes_bits);
        let problem = match forgoes_bits {
            true => Cow::Owned(without_bits(&trace.problem)),
            false => Cow::Borrowed(&trace.problem),
        };
        let planner = Planner::new(&problem, effort);
        // The slack lets the plan outlast a slow drift, such as a growing list of losses.
        let limit = room.map(|room| trace.start + room - room / 2000);
        let old = old.filter(|old| !old.has_compared).and_then(|old| old.solution.as_ref());
        let has_compared = limit.is_some() && for_moves > Bytes::ZERO;
        let mut solution = match (old, limit) {
            (_, Some(limit)) if has_compared => {
                with_or_without_moves(&trace.problem, effort, limit, for_moves)
            }
            (Some(old), _) => planner.polish(old, limit),
            (None, Some(limit)) => planner.within(limit, MOST_FORWARDS),
            (None, None) => planner.lowest(MIN_FORWARDS),
        }?;
        if let (None, false, Some((rival, limit))) =
            (old, has_compared, solution.as_ref().zip(limit))
            && let Some(faster) = faster_without_bits(trace, effort, limit, rival)?
        {
            (solution, forgoes_bits) = (Some(faster), true);
        }
        // Where the search for the lowest peak stopped early, no plan at all may be lower.
        let is_of_use = |it: &Solution| {
            room.is_some()
                || trace.traits.was_planned
                || !it.was_cut_short
                || it.limit <= trace.peak
        };
        let solution = solution.filter(is_of_use).map(Arc::new);
        let needless = solution.as_ref().map(|it| lean::needless_records(trace, &it.plan));
        Ok(Solved {
            room,
            solution,
            needless_records: needless.unwrap_or_default(),
            effort,
            has_compared,
            forgoes_bits,
        })
    }

    fn suits(&self, start: Bytes, room: Option<Bytes>) -> bool {
        let (Some(then), Some(now)) = (self.room, room) else { return self.room == room };
        now <= then + then / 50 && self.solution.as_ref().is_none_or(|it| it.limit <= start + now)
    }
}
