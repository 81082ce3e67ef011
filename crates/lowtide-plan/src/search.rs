//! The planner's entry points. Every plan that leaves here has passed the checker.

use crate::check::{Outcome, check};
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

/// The cheapest plan found that stays within `limit` and runs at most `forwards` extra forwards.
pub fn solve(problem: &Problem, limit: u64, forwards: u64) -> Option<Solution> {
    attempts(problem, limit, forwards).min_by_key(|solution| solution.outcome.cost)
}

/// The plan found with the lowest peak among those that run at most `forwards` extra forwards.
pub fn lowest(problem: &Problem, forwards: u64) -> Option<Solution> {
    let mut best = attempts(problem, u64::MAX, u64::MAX).next()?;
    let mut too_low = problem.lower_bound().saturating_sub(1);
    let start = problem.steps.first().map_or(0, |step| step.idle);
    // Steps often bottom out at the bound itself, so that is the first guess.
    let mut guess = too_low + 1;
    while best.outcome.peak - too_low > 1 + best.outcome.peak.saturating_sub(start) / RESOLUTION {
        match attempts(problem, guess, forwards).next() {
            Some(solution) => best = solution,
            None => too_low = guess,
        }
        too_low = too_low.min(best.outcome.peak);
        // The answer is usually much nearer the bound than the plain peak.
        guess = too_low + (best.outcome.peak - too_low).div_ceil(3);
    }
    let cheaper = solve(problem, best.outcome.peak, forwards);
    Some(cheaper.filter(|other| other.outcome.cost < best.outcome.cost).unwrap_or(best))
}

fn attempts(problem: &Problem, limit: u64, forwards: u64) -> impl Iterator<Item = Solution> {
    let most_cost = problem.forward_cost().saturating_mul(forwards);
    let count = if problem.steps.len() > LONG_TIMELINE { 1 } else { TACTICS.len() };
    let count = if limit < problem.lower_bound() { 0 } else { count };
    TACTICS[..count].iter().filter_map(move |&tactic| {
        let plan = Plan::from_replays(problem, simulate(problem, limit, most_cost, tactic).ok()?);
        let outcome = check(problem, &plan);
        debug_assert!(outcome.is_ok_and(|outcome| outcome.peak <= limit), "{outcome:?}");
        let outcome = outcome.ok().filter(|outcome| outcome.peak <= limit)?;
        Some(Solution { plan, outcome })
    })
}
