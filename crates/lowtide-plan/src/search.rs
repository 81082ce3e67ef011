//! The planner's entry points. Every plan that leaves here has passed the checker.

use crate::anneal::anneal;
use crate::check::{Outcome, check};
use crate::graph::OpId;
use crate::greedy::{Tactic, simulate};
use crate::plan::Plan;
use crate::problem::Problem;

const TACTICS: [Tactic; 4] = [
    Tactic { spare_readers: 2, downstream_weight: 1.0 },
    Tactic { spare_readers: 2, downstream_weight: 0.1 },
    Tactic { spare_readers: 1, downstream_weight: 1.0 },
    Tactic { spare_readers: usize::MAX, downstream_weight: 0.3 },
];
/// Beyond this many steps only the first tactic is tried.
const LONG_TIMELINE: usize = 20_000;
/// Polishing seldom divides the cost of a greedy plan by more than this.
const POLISH_GAIN: u64 = 2;
/// The search for the lowest peak stops within one part in this many of the step's own growth.
const RESOLUTION: u64 = 400;

/// A checked plan.
#[derive(Clone, Debug)]
pub struct Solution {
    /// What to do.
    pub plan: Plan,
    /// What the checker measured.
    pub outcome: Outcome,
}

/// How hard to look. Each is a count of moves, not a time, so results do not depend on the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Greedy, with needless replays removed: milliseconds.
    Quick,
    /// For a step that keeps coming: a tenth of a second or so.
    Normal,
    /// For benchmarks: a few seconds.
    Thorough,
}

impl Effort {
    fn moves(self, problem: &Problem) -> u64 {
        let ops = problem.graph.ops().len() as u64;
        match self {
            Effort::Quick => 0,
            _ if problem.steps.len() >= LONG_TIMELINE => 10_000,
            Effort::Normal => (1000 * ops).min(32_000),
            Effort::Thorough => (10_000 * ops).min(100_000),
        }
    }
}

/// The cheapest plan found that stays within `limit` and runs at most `forwards` extra forwards.
pub fn solve(problem: &Problem, limit: u64, forwards: u64, effort: Effort) -> Option<Solution> {
    if limit < problem.lower_bound() {
        return None;
    }
    let most_cost = problem.forward_cost().saturating_mul(forwards);
    // Where greed thrashes, it is slow and its plan is a worse start than none.
    let afresh = (effort == Effort::Thorough && problem.steps.len() < LONG_TIMELINE)
        .then(|| polish(problem, limit, None, effort))
        .flatten()
        .filter(|it| it.outcome.cost <= most_cost);
    let worth_polishing = afresh.as_ref().map(|it| it.outcome.cost.saturating_mul(POLISH_GAIN));
    let greedy = greedy_best(problem, limit, most_cost.min(worth_polishing.unwrap_or(u64::MAX)));
    if greedy.as_ref().is_some_and(|greedy| greedy.outcome.cost == 0) {
        return greedy;
    }
    // Near the floor, greed can fail at one limit and succeed at a lower one.
    let start = greedy.or_else(|| afresh.clone()).or_else(|| {
        lowest(problem, forwards.min(16), Effort::Quick).filter(|it| it.outcome.peak <= limit)
    });
    let polished = polish(problem, limit, start.as_ref().map(|start| &start.plan), effort);
    let found = [polished, afresh, start].into_iter().flatten();
    let best = found.min_by_key(|it| (it.outcome.cost, it.outcome.peak));
    best.filter(|solution| solution.outcome.cost <= most_cost)
}

/// Anneals `start`, which may come from other sizes and pass the limit. Without one it starts
/// from keeping everything, and may still find a plan where the greedy tactics found none.
pub fn polish(
    problem: &Problem,
    limit: u64,
    start: Option<&Plan>,
    effort: Effort,
) -> Option<Solution> {
    let replays = |step| start.map_or(Vec::new(), |start| start.replays(step).to_vec());
    let start: Vec<_> = (0..problem.steps.len()).map(replays).collect();
    checked(problem, limit, anneal(problem, limit, &start, effort.moves(problem))?)
}

/// The plan found with the lowest peak among those that run at most `forwards` extra forwards;
/// `None` if the problem [is too long](Problem::is_too_long_to_search).
pub fn lowest(problem: &Problem, forwards: u64, effort: Effort) -> Option<Solution> {
    if problem.is_too_long_to_search() {
        return None;
    }
    let most_cost = problem.forward_cost().saturating_mul(forwards);
    let any = |limit| tactics(problem).iter().find_map(|&it| greedy(problem, limit, most_cost, it));
    let mut best = any(u64::MAX)?;
    let mut too_low = problem.lower_bound().saturating_sub(1);
    let start = problem.steps.first().map_or(0, |step| step.idle);
    // Steps often bottom out at the bound itself, so that is the first guess.
    let mut guess = too_low + 1;
    while best.outcome.peak - too_low > 1 + best.outcome.peak.saturating_sub(start) / RESOLUTION {
        match any(guess) {
            Some(solution) => best = solution,
            None => too_low = guess,
        }
        too_low = too_low.min(best.outcome.peak);
        // The answer is usually much nearer the bound than the plain peak.
        guess = too_low + (best.outcome.peak - too_low).div_ceil(3);
    }
    polish(problem, best.outcome.peak, Some(&best.plan), effort).or(Some(best))
}

/// Plans at about `count` limits, from the plain peak down to the lowest. Each has a lower peak
/// and a higher cost than the one before.
pub fn frontier(problem: &Problem, forwards: u64, count: u64, effort: Effort) -> Vec<Outcome> {
    let Some(plain) = solve(problem, u64::MAX, 0, effort) else { return Vec::new() };
    let lowest = lowest(problem, forwards, effort);
    let top = plain.outcome.peak;
    let bottom = lowest.as_ref().map_or(problem.lower_bound(), |it| it.outcome.peak);
    let limits = (1..count).map(|index| bottom + top.saturating_sub(bottom) / count * index);
    let between = limits.filter_map(|limit| solve(problem, limit, forwards, effort));
    let mut outcomes: Vec<_> = between.chain([plain]).chain(lowest).map(|it| it.outcome).collect();
    outcomes.sort_by_key(|outcome| (outcome.cost, outcome.peak));
    outcomes.dedup_by(|dearer, cheaper| dearer.peak >= cheaper.peak);
    outcomes
}

/// The cheapest plan of any tactic.
pub(crate) fn greedy_best(problem: &Problem, limit: u64, most_cost: u64) -> Option<Solution> {
    let mut best: Option<Solution> = None;
    for &tactic in tactics(problem) {
        let to_beat = best.as_ref().map_or(most_cost, |best| best.outcome.cost);
        best = greedy(problem, limit, to_beat, tactic).or(best);
        if best.as_ref().is_some_and(|best| best.outcome.cost == 0) {
            break;
        }
    }
    best
}

/// The plan of the tactic that is most often the best, for searches that ask many times.
pub(crate) fn sketch(problem: &Problem, limit: u64, most_cost: u64) -> Option<Solution> {
    (limit >= problem.lower_bound()).then(|| greedy(problem, limit, most_cost, TACTICS[0]))?
}

fn tactics(problem: &Problem) -> &'static [Tactic] {
    &TACTICS[..if problem.steps.len() >= LONG_TIMELINE { 1 } else { TACTICS.len() }]
}

fn greedy(problem: &Problem, limit: u64, most_cost: u64, tactic: Tactic) -> Option<Solution> {
    checked(problem, limit, simulate(problem, limit, most_cost, tactic).ok()?)
}

fn checked(problem: &Problem, limit: u64, replays: Vec<Vec<OpId>>) -> Option<Solution> {
    let plan = Plan::from_replays(problem, replays);
    let outcome = check(problem, &plan);
    debug_assert!(outcome.is_ok_and(|outcome| outcome.peak <= limit), "{outcome:?} for {limit}");
    Some(Solution { plan, outcome: outcome.ok().filter(|outcome| outcome.peak <= limit)? })
}
