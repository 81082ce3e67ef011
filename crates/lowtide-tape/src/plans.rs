//! Remembers recent episodes, and plans for one when it looks like coming again.

use std::sync::Arc;

use lowtide_plan::{Plan, lowest, solve};

use crate::episode::{Script, Trace};

/// `"min"` may run this many extra forwards.
const FRUGAL_FORWARDS: u64 = 3;
/// No plan, and no cautious step, runs more extra forwards than this.
pub(crate) const MOST_FORWARDS: u64 = 64;
const MOST_REMEMBERED: usize = 16;
/// Planning stops after this many episodes in a row began alike and then went their own ways.
const MOST_SURPRISES: u32 = 2;

struct Solved {
    /// What the episode was allowed above its start.
    room: Option<u64>,
    /// The plan and how far it rises above the start; `None` if there is no plan for this room.
    plan: Option<(Arc<Plan>, u64)>,
}

struct Remembered {
    trace: Arc<Trace>,
    surprises: u32,
    solved: Option<Solved>,
}

/// Most recently used last.
#[derive(Default)]
pub(crate) struct Plans {
    episodes: Vec<Remembered>,
}

impl Plans {
    /// A plan for an episode that begins with `opening`, at `start` bytes, with `room` above that.
    pub fn find(&mut self, opening: u64, start: u64, room: Option<u64>) -> Option<Script> {
        let index = self.nearest(opening, start)?;
        self.episodes[index..].rotate_left(1);
        let known = self.episodes.last_mut().filter(|known| known.surprises < MOST_SURPRISES)?;
        if !known.solved.as_ref().is_some_and(|solved| solved.suits(room)) {
            known.solved = Some(Solved::new(&known.trace, room));
        }
        let (plan, _) = known.solved.as_ref()?.plan.clone()?;
        Some(Script { trace: known.trace.clone(), plan })
    }

    /// `went_to_plan`: a plan was followed to the end and needed no correction.
    pub fn remember(&mut self, trace: Arc<Trace>, went_to_plan: bool) {
        let Some(first) = trace.ticks.first().filter(|_| !trace.partial && !trace.dictated) else {
            return;
        };
        // Accumulated gradients change both the start and the timeline, so each has its own entry.
        let tolerance = trace.problem.lower_bound().saturating_sub(trace.start) / 50;
        let same = self.nearest(first.signature, trace.start);
        let same =
            same.filter(|&i| self.episodes[i].trace.start.abs_diff(trace.start) <= tolerance);
        if same.is_some() && went_to_plan {
            return;
        }
        let surprises = match same.map(|index| self.episodes.remove(index)) {
            Some(old) if old.trace.signature != trace.signature => old.surprises + 1,
            _ => 0,
        };
        if self.episodes.len() == MOST_REMEMBERED {
            self.episodes.remove(0);
        }
        self.episodes.push(Remembered { trace, surprises, solved: None });
    }

    fn nearest(&self, opening: u64, start: u64) -> Option<usize> {
        let trace = |index: usize| &self.episodes[index].trace;
        let alike = (0..self.episodes.len()).filter(|&i| trace(i).ticks[0].signature == opening);
        alike.min_by_key(|&index| trace(index).start.abs_diff(start))
    }
}

impl Solved {
    fn new(trace: &Trace, room: Option<u64>) -> Solved {
        let solution = match room {
            // The slack lets the plan outlast a slow drift, such as a growing list of losses.
            Some(room) => solve(&trace.problem, trace.start + room - room / 2000, MOST_FORWARDS),
            None => lowest(&trace.problem, FRUGAL_FORWARDS),
        };
        let rise = |peak: u64| peak.saturating_sub(trace.start);
        Solved { room, plan: solution.map(|it| (Arc::new(it.plan), rise(it.outcome.peak))) }
    }

    fn suits(&self, room: Option<u64>) -> bool {
        let (Some(then), Some(now)) = (self.room, room) else { return self.room == room };
        now <= then + then / 50 && self.plan.as_ref().is_none_or(|&(_, rise)| rise <= now)
    }
}
