//! Searches for the replays that solve a lowered problem. One that runs out of [`Work`] returns
//! the best that it has found.

use lowtide_units::{Bytes, Nanos};

pub(crate) use crate::anneal::Draft;
use crate::anneal::anneal;
use crate::greedy::{GaveUp, Tactic, simulate};
use crate::problem::Problem;
use crate::work::Work;

const TACTICS: [Tactic; 4] = [
    Tactic { spare_readers: 2, downstream_weight: 1.0 },
    Tactic { spare_readers: 1, downstream_weight: 1.0 },
    Tactic { spare_readers: 2, downstream_weight: 0.1 },
    Tactic { spare_readers: usize::MAX, downstream_weight: 0.3 },
];
/// Beyond this many events only the first tactic is tried.
const LONG_TIMELINE: usize = 20_000;
/// Polishing seldom divides the cost of a greedy plan by more than this.
const POLISH_GAIN: u64 = 2;
/// The search for the lowest peak stops within one part in this many of the iteration's own growth.
const RESOLUTION: u64 = 400;
/// The same, for its first pass.
const ROUGH_RESOLUTION: u64 = 20;
/// What one try at a limit may take, where there are others to make. Those that take longer thrash.
const TRY_STEPS: u64 = 16_000_000;

/// How hard to look. Each is a count of moves and steps, not a time, so results do not depend on
/// the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Greedy, with needless replays removed: milliseconds, and under a second at the most.
    Quick,
    /// For an iteration that keeps coming: a tenth of a second or so, with the same bound.
    Normal,
    /// For benchmarks: a few seconds.
    Thorough,
}

impl Effort {
    /// The bound on the search for one plan.
    pub(crate) fn steps(self) -> u64 {
        if self == Effort::Thorough { 3_000_000_000 } else { 60_000_000 }
    }

    fn moves(self, problem: &Problem) -> u64 {
        let ops = problem.graph.ops().len() as u64;
        match self {
            Effort::Quick => 0,
            _ if problem.events.len() >= LONG_TIMELINE => 10_000,
            Effort::Normal => (1000 * ops).min(32_000),
            Effort::Thorough => (10_000 * ops).min(100_000),
        }
    }
}

/// The searches of one problem.
#[derive(Clone, Copy)]
pub(crate) struct Search<'a> {
    pub problem: &'a Problem,
    pub effort: Effort,
    pub work: &'a Work<'a>,
}

impl Search<'_> {
    /// The cheapest plan found that stays within `limit` and runs at most `forwards` extra forwards.
    pub fn solve(self, limit: Bytes, forwards: u64) -> Option<Draft> {
        let Search { problem, effort, work } = self;
        if limit < problem.lower_bound() {
            return None;
        }
        let most_cost = problem.forward_cost().saturating_mul(forwards);
        // Where greed thrashes, it is slow and its plan is a worse start than none.
        let afresh = (effort == Effort::Thorough && problem.events.len() < LONG_TIMELINE)
            .then(|| work.at_most(work.left() / 2, || self.polish(limit, None)))
            .flatten()
            .filter(|it| it.cost <= most_cost);
        let worth_polishing = afresh.as_ref().map(|it| it.cost.saturating_mul(POLISH_GAIN));
        let greedy = self.greedy_best(limit, most_cost.min(worth_polishing.unwrap_or(Nanos::MAX)));
        if greedy.as_ref().is_some_and(|greedy| greedy.cost == Nanos::ZERO) {
            return greedy;
        }
        let start = greedy.or_else(|| afresh.clone()).or_else(|| self.undercut(limit, forwards));
        let polished = self.polish(limit, start.as_ref());
        let found = [polished, afresh, start].into_iter().flatten();
        let best = found.min_by_key(|it| (it.cost, it.peak));
        best.filter(|draft| draft.cost <= most_cost)
    }

    /// Near the floor, greed can fail at one limit and succeed at a lower one.
    pub fn undercut(self, limit: Bytes, forwards: u64) -> Option<Draft> {
        let quick = Search { effort: Effort::Quick, ..self };
        quick.lowest(forwards.min(16)).filter(|it| it.peak <= limit)
    }

    /// Anneals `start`, which may pass the limit. Without one it starts
    /// from keeping everything, and may still find a plan where the greedy tactics found none.
    pub fn polish(self, limit: Bytes, start: Option<&Draft>) -> Option<Draft> {
        let Search { problem, effort, work } = self;
        let replays = start.map_or(&[][..], |start| &start.replays);
        (!work.is_spent()).then(|| anneal(problem, limit, replays, effort.moves(problem), work))?
    }

    /// The plan found with the lowest peak among those that run at most `forwards` extra forwards;
    /// `None` if the problem [is too long](Problem::is_too_long_to_search).
    pub fn lowest(self, forwards: u64) -> Option<Draft> {
        let best = self.work.at_most(self.work.left() / 8 * 7, || self.lowest_greedy(forwards))?;
        self.polish(best.peak, Some(&best)).or(Some(best))
    }

    /// [`Search::lowest`], unpolished. Tries near the floor are the dear ones, so each tactic has
    /// a rough pass before any has a fine one.
    pub fn lowest_greedy(self, forwards: u64) -> Option<Draft> {
        if self.problem.is_too_long_to_search() {
            return None;
        }
        let (bound, most_cost) =
            (self.problem.lower_bound(), self.problem.forward_cost().saturating_mul(forwards));
        let mut best = self.any(Bytes::MAX, most_cost, &TACTICS[..1])?;
        // Iterations often bottom out at the bound itself.
        let at_bound = || self.any(bound, most_cost, &TACTICS[..1]);
        if let Some(draft) = self.work.at_most(TRY_STEPS / 3, at_bound) {
            return Some(draft);
        }
        for (index, tactics) in self.tactics().chunks(1).enumerate() {
            let first = match index {
                0 => bound + best.peak.above(bound) / 3,
                _ => best.peak.above(self.growth(&best) / ROUGH_RESOLUTION).max(bound),
            };
            best = self.descend(best, first, ROUGH_RESOLUTION, most_cost, tactics);
        }
        Some(self.descend(best, bound, RESOLUTION, most_cost, self.tactics()))
    }

    /// Bisects between the lower bound and the peak of `best`, starting from `guess`.
    fn descend(
        self,
        mut best: Draft,
        mut guess: Bytes,
        resolution: u64,
        most_cost: Nanos,
        tactics: &[Tactic],
    ) -> Draft {
        let mut too_low = self.problem.lower_bound().above(Bytes(1));
        while best.peak.above(too_low) > Bytes(1) + self.growth(&best) / resolution {
            match self.any(guess, most_cost, tactics) {
                Some(draft) => best = draft,
                None => too_low = guess,
            }
            // The answer is usually much nearer the bound than the plain peak.
            guess = too_low + (best.peak.above(too_low) + Bytes(2)) / 3;
        }
        best
    }

    /// How far the peak of `draft` is above the iteration's start.
    pub fn growth(self, draft: &Draft) -> Bytes {
        draft.peak.above(self.problem.events.first().map_or(Bytes::ZERO, |event| event.idle))
    }

    /// The plan of the first of `tactics` to find one.
    pub fn any(self, limit: Bytes, most_cost: Nanos, tactics: &[Tactic]) -> Option<Draft> {
        let attempt = |&it| self.work.at_most(TRY_STEPS, || self.greedy(limit, most_cost, it).ok());
        tactics.iter().find_map(attempt)
    }

    /// The cheapest plan of any tactic. One that thrashes waits until the others have failed.
    pub fn greedy_best(self, limit: Bytes, most_cost: Nanos) -> Option<Draft> {
        let (mut best, mut slow) = (None::<Draft>, None);
        let steps = match self.tactics() {
            [_] => u64::MAX,
            _ => TRY_STEPS.max(self.work.left() / 5),
        };
        for &tactic in self.tactics() {
            let to_beat = best.as_ref().map_or(most_cost, |best| best.cost);
            match self.work.at_most(steps, || self.greedy(limit, to_beat, tactic)) {
                Ok(draft) if draft.cost == Nanos::ZERO => return Some(draft),
                Ok(draft) => best = Some(draft),
                Err(GaveUp::OutOfSteps) => slow = slow.or(Some(tactic)),
                Err(GaveUp::OutOfReach) => {}
            }
        }
        best.or_else(|| self.greedy(limit, most_cost, slow?).ok())
    }

    /// The plan of the tactic that is most often the best, for searches that ask many times.
    pub fn sketch(self, limit: Bytes, most_cost: Nanos) -> Option<Draft> {
        (limit >= self.problem.lower_bound()).then(|| self.any(limit, most_cost, &TACTICS[..1]))?
    }

    pub fn tactics(self) -> &'static [Tactic] {
        &TACTICS[..if self.problem.events.len() >= LONG_TIMELINE { 1 } else { TACTICS.len() }]
    }

    fn greedy(self, limit: Bytes, most_cost: Nanos, tactic: Tactic) -> Result<Draft, GaveUp> {
        let replays = simulate(self.problem, limit, most_cost, tactic, self.work);
        if matches!(replays, Err(GaveUp::OutOfSteps)) {
            self.work.note_cut_short();
        }
        let draft = Draft::measure(self.problem, &replays?, self.work);
        draft.filter(|draft| draft.peak <= limit).ok_or(GaveUp::OutOfReach)
    }
}
