//! Searches for the replays that solve a lowered problem.

use lowtide_units::{Bytes, Nanos};

pub(crate) use crate::anneal::Draft;
use crate::anneal::anneal;
use crate::greedy::{Tactic, simulate};
use crate::problem::Problem;

const TACTICS: [Tactic; 4] = [
    Tactic { spare_readers: 2, downstream_weight: 1.0 },
    Tactic { spare_readers: 2, downstream_weight: 0.1 },
    Tactic { spare_readers: 1, downstream_weight: 1.0 },
    Tactic { spare_readers: usize::MAX, downstream_weight: 0.3 },
];
/// Beyond this many events only the first tactic is tried.
const LONG_TIMELINE: usize = 20_000;
/// Polishing seldom divides the cost of a greedy plan by more than this.
const POLISH_GAIN: u64 = 2;
/// The search for the lowest peak stops within one part in this many of the iteration's own growth.
const RESOLUTION: u64 = 400;

/// How hard to look. Each is a count of moves, not a time, so results do not depend on the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Greedy, with needless replays removed: milliseconds.
    Quick,
    /// For an iteration that keeps coming: a tenth of a second or so.
    Normal,
    /// For benchmarks: a few seconds.
    Thorough,
}

impl Effort {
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

/// The cheapest plan found that stays within `limit` and runs at most `forwards` extra forwards.
pub(crate) fn solve(
    problem: &Problem,
    limit: Bytes,
    forwards: u64,
    effort: Effort,
) -> Option<Draft> {
    if limit < problem.lower_bound() {
        return None;
    }
    let most_cost = problem.forward_cost().saturating_mul(forwards);
    // Where greed thrashes, it is slow and its plan is a worse start than none.
    let afresh = (effort == Effort::Thorough && problem.events.len() < LONG_TIMELINE)
        .then(|| polish(problem, limit, None, effort))
        .flatten()
        .filter(|it| it.cost <= most_cost);
    let worth_polishing = afresh.as_ref().map(|it| it.cost.saturating_mul(POLISH_GAIN));
    let greedy = greedy_best(problem, limit, most_cost.min(worth_polishing.unwrap_or(Nanos::MAX)));
    if greedy.as_ref().is_some_and(|greedy| greedy.cost == Nanos::ZERO) {
        return greedy;
    }
    // Near the floor, greed can fail at one limit and succeed at a lower one.
    let start = greedy
        .or_else(|| afresh.clone())
        .or_else(|| lowest(problem, forwards.min(16), Effort::Quick).filter(|it| it.peak <= limit));
    let polished = polish(problem, limit, start.as_ref(), effort);
    let found = [polished, afresh, start].into_iter().flatten();
    let best = found.min_by_key(|it| (it.cost, it.peak));
    best.filter(|draft| draft.cost <= most_cost)
}

/// Anneals `start`, which may pass the limit. Without one it starts
/// from keeping everything, and may still find a plan where the greedy tactics found none.
pub(crate) fn polish(
    problem: &Problem,
    limit: Bytes,
    start: Option<&Draft>,
    effort: Effort,
) -> Option<Draft> {
    anneal(problem, limit, start.map_or(&[], |start| &start.replays), effort.moves(problem))
}

/// The plan found with the lowest peak among those that run at most `forwards` extra forwards;
/// `None` if the problem [is too long](Problem::is_too_long_to_search).
pub(crate) fn lowest(problem: &Problem, forwards: u64, effort: Effort) -> Option<Draft> {
    if problem.is_too_long_to_search() {
        return None;
    }
    let most_cost = problem.forward_cost().saturating_mul(forwards);
    let any = |limit| tactics(problem).iter().find_map(|&it| greedy(problem, limit, most_cost, it));
    let mut best = any(Bytes::MAX)?;
    let mut too_low = problem.lower_bound().above(Bytes(1));
    let start = problem.events.first().map_or(Bytes::ZERO, |event| event.idle);
    // Iterations often bottom out at the bound itself, so that is the first guess.
    let mut guess = too_low + Bytes(1);
    while best.peak - too_low > Bytes(1) + best.peak.above(start) / RESOLUTION {
        match any(guess) {
            Some(draft) => best = draft,
            None => too_low = guess,
        }
        too_low = too_low.min(best.peak);
        // The answer is usually much nearer the bound than the plain peak.
        guess = too_low + (best.peak - too_low + Bytes(2)) / 3;
    }
    polish(problem, best.peak, Some(&best), effort).or(Some(best))
}

/// The cheapest plan of any tactic.
pub(crate) fn greedy_best(problem: &Problem, limit: Bytes, most_cost: Nanos) -> Option<Draft> {
    let mut best: Option<Draft> = None;
    for &tactic in tactics(problem) {
        let to_beat = best.as_ref().map_or(most_cost, |best| best.cost);
        best = greedy(problem, limit, to_beat, tactic).or(best);
        if best.as_ref().is_some_and(|best| best.cost == Nanos::ZERO) {
            break;
        }
    }
    best
}

/// The plan of the tactic that is most often the best, for searches that ask many times.
pub(crate) fn sketch(problem: &Problem, limit: Bytes, most_cost: Nanos) -> Option<Draft> {
    (limit >= problem.lower_bound()).then(|| greedy(problem, limit, most_cost, TACTICS[0]))?
}

fn tactics(problem: &Problem) -> &'static [Tactic] {
    &TACTICS[..if problem.events.len() >= LONG_TIMELINE { 1 } else { TACTICS.len() }]
}

fn greedy(problem: &Problem, limit: Bytes, most_cost: Nanos, tactic: Tactic) -> Option<Draft> {
    let replays = simulate(problem, limit, most_cost, tactic).ok()?;
    Draft::measure(problem, &replays).filter(|draft| draft.peak <= limit)
}
