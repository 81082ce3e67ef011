//! Remembers recent episodes, and plans for one when it, or a slightly smaller one, comes again.
//!
//! A plan that fits some sizes fits all smaller ones. So lengths that change at every step settle
//! into a ladder of remembered episodes, each of which serves those a little below it.

use std::sync::Arc;

use lowtide_plan::{Effort, Plan, Solution, lowest, polish, solve, solve_rounding};

use crate::episode::{Mark, Script, Trace};

/// `"min"` may run this many extra forwards.
pub(crate) const FRUGAL_FORWARDS: u64 = 3;
/// No plan, and no cautious step, runs more extra forwards than this.
pub(crate) const MOST_FORWARDS: u64 = 64;
const MOST_REMEMBERED: usize = 48;
/// The remembered episodes have at most this many ticks between them, unless there is only one.
const MOST_TICKS: usize = 400_000;
/// Planning stops after this many episodes in a row began alike and then went their own ways.
const MOST_SURPRISES: u32 = 2;
/// A plan serves episodes that are smaller by up to one part in this many.
const RUNG: u64 = 12;
/// A quick plan is polished once it has been asked for this often with the very same sizes, or
/// [`RUNG`] times as often with smaller ones.
const USES_BEFORE_POLISH: u64 = 2;

struct Solved {
    /// What the episode was allowed above its start.
    room: Option<u64>,
    /// The plan and how far it rises above the start; `None` if there is no plan for this room.
    plan: Option<(Arc<Plan>, u64)>,
    effort: Effort,
}

struct Remembered {
    trace: Arc<Trace>,
    surprises: u32,
    demand: u64,
    solved: Option<Solved>,
}

/// Most recently used last.
#[derive(Default)]
pub(crate) struct Plans {
    episodes: Vec<Remembered>,
}

impl Plans {
    /// What is known of an episode that begins with `opening`, at `start` bytes, with `room` above.
    pub fn find(&mut self, opening: Mark, start: u64, room: Option<u64>) -> Option<Script> {
        let index = self.nearest(opening, start)?;
        self.episodes[index..].rotate_left(1);
        let known = self.episodes.last_mut()?;
        let (trace, size) = (known.trace.clone(), known.trace.ticks[0].mark.size);
        // A much larger episode still bounds what each op will allocate.
        if size - opening.size > size / RUNG || known.surprises >= MOST_SURPRISES {
            return Some(Script { trace, plan: None });
        }
        known.demand += if size == opening.size { RUNG } else { 1 };
        let effort =
            if known.demand >= RUNG * USES_BEFORE_POLISH { Effort::Normal } else { Effort::Quick };
        let old = known.solved.take().filter(|solved| solved.suits(room));
        let solved = known.solved.insert(match old {
            Some(old) if old.effort >= effort => old,
            old => Solved::new(&trace, room, effort, old),
        });
        Some(Script { trace, plan: solved.plan.as_ref().map(|(plan, _)| plan.clone()) })
    }

    /// `followed`: the trace of a plan that served to the end and needed no correction.
    pub fn remember(&mut self, trace: Arc<Trace>, followed: Option<&Trace>) {
        let Some(first) = trace.ticks.first().filter(|_| !trace.partial && !trace.dictated) else {
            return;
        };
        // Accumulated gradients change both the start and the timeline, so each has its own entry.
        let tolerance = trace.problem.lower_bound().saturating_sub(trace.start) / 20;
        let starts_alike = |other: &Trace| other.start.abs_diff(trace.start) <= tolerance;
        if followed.is_some_and(starts_alike) {
            return;
        }
        let is_same = |known: &Remembered| {
            known.trace.ticks[0].mark == first.mark && starts_alike(&known.trace)
        };
        let surprises =
            match self.episodes.iter().position(is_same).map(|it| self.episodes.remove(it)) {
                Some(old) if old.trace.signature != trace.signature => old.surprises + 1,
                _ => 0,
            };
        self.episodes.push(Remembered { trace, surprises, demand: 0, solved: None });
        let ticks =
            |episodes: &[Remembered]| episodes.iter().map(|it| it.trace.ticks.len()).sum::<usize>();
        while self.episodes.len() > MOST_REMEMBERED
            || (self.episodes.len() > 1 && ticks(&self.episodes) > MOST_TICKS)
        {
            self.episodes.remove(0);
        }
    }

    /// Among the episodes that begin alike and are no smaller: one on the next rung, the nearest
    /// in its start, or else the smallest.
    fn nearest(&self, opening: Mark, start: u64) -> Option<usize> {
        let traces = self.episodes.iter().map(|known| &known.trace).enumerate();
        let covering = traces.filter(|(_, trace)| trace.ticks[0].mark.covers(opening));
        let distance = |trace: &Trace| {
            let (size, scale) = (trace.ticks[0].mark.size, trace.problem.steps[0].busy.max(1));
            let is_near = size - opening.size <= size / RUNG;
            let starts_apart = 20 * trace.start.abs_diff(start) / scale;
            (!is_near, if is_near { starts_apart } else { 0 }, size, trace.start.abs_diff(start))
        };
        covering.min_by_key(|(_, trace)| distance(trace)).map(|(index, _)| index)
    }
}

impl Solved {
    fn new(trace: &Trace, room: Option<u64>, effort: Effort, old: Option<Solved>) -> Solved {
        let problem = &trace.problem;
        // The slack lets the plan outlast a slow drift, such as a growing list of losses.
        let limit = room.map(|room| trace.start + room - room / 2000);
        // A plan that rounds is no start for one that does not.
        let old = old.and_then(|old| old.plan).filter(|_| trace.roundable.is_empty());
        let solution = match (old, limit) {
            (Some((plan, rise)), _) => {
                polish(problem, limit.unwrap_or(0).max(trace.start + rise), Some(&plan), effort)
            }
            (None, Some(limit)) => solve(problem, limit, MOST_FORWARDS, effort),
            (None, None) => lowest(problem, FRUGAL_FORWARDS, effort),
        };
        let rounding = solution.as_ref().filter(|it| it.outcome.cost > 0).and_then(|exact| {
            // Exact gradients are worth a little time.
            let to_beat = exact.outcome.cost - exact.outcome.cost / 8;
            let limit = limit.unwrap_or(exact.outcome.peak);
            solve_rounding(problem, &trace.roundable, limit, to_beat, effort)
        });
        let keep = |it: Solution| (Arc::new(it.plan), it.outcome.peak.saturating_sub(trace.start));
        Solved { room, plan: rounding.or(solution).map(keep), effort }
    }

    fn suits(&self, room: Option<u64>) -> bool {
        let (Some(then), Some(now)) = (self.room, room) else { return self.room == room };
        now <= then + then / 50 && self.plan.as_ref().is_none_or(|&(_, rise)| rise <= now)
    }
}
