//! The planner's entry points. Every plan that leaves here has passed the checker.

use lowtide_units::{Bytes, Nanos};

use crate::check::{Outcome, Violation, check};
use crate::lossy;
use crate::lowered::Lowered;
use crate::plan::Plan;
use crate::problem::Problem;
use crate::search::{self, Draft, Effort};

/// A checked plan.
#[derive(Clone, Debug)]
pub struct Solution {
    /// What to do.
    pub plan: Plan,
    /// What the checker measured.
    pub outcome: Outcome,
    /// The limit that the planner needs for it, which may be a little above the peak.
    pub limit: Bytes,
    /// The best exact plan, which a later search can start from.
    exact: Draft,
}

/// A violation is a fault of the planner's. That no plan was found is `None`.
type Found = Result<Option<Solution>, Violation>;

/// Plans one problem. No plan runs more than `forwards` extra forwards.
pub struct Planner<'a> {
    problem: &'a Problem,
    lowered: Lowered,
    effort: Effort,
}

impl<'a> Planner<'a> {
    /// Takes time in proportion to the problem's size.
    pub fn new(problem: &'a Problem, effort: Effort) -> Self {
        Planner { problem, lowered: Lowered::new(problem), effort }
    }

    /// The fastest plan found that stays within `limit`.
    pub fn within(&self, limit: Bytes, forwards: u64) -> Found {
        self.finish(search::solve(&self.lowered.problem, limit, forwards, self.effort), Some(limit))
    }

    /// The plan found with the lowest peak, unless the problem
    /// [is too long](Problem::is_too_long_to_search).
    pub fn lowest(&self, forwards: u64) -> Found {
        self.finish(search::lowest(&self.lowered.problem, forwards, self.effort), None)
    }

    /// Improves on a solution to the same problem, within `limit` or that solution's own.
    pub fn polish(&self, start: Solution, limit: Option<Bytes>) -> Found {
        let limit = limit.map_or(start.exact.peak, |limit| limit.max(start.limit));
        let draft = search::polish(&self.lowered.problem, limit, Some(&start.exact), self.effort);
        Ok(self.finish(draft, Some(limit))?.or(Some(start)))
    }

    /// Whether [`Planner::within`] would find a plan.
    pub fn fits(&self, limit: Bytes, forwards: u64) -> Result<bool, Violation> {
        let draft = search::solve(&self.lowered.problem, limit, forwards, self.effort);
        Ok(self.checked(draft, None)?.is_some())
    }

    /// The limit of [`Planner::lowest`], with exact forms alone.
    pub fn floor(&self, forwards: u64) -> Result<Option<Bytes>, Violation> {
        let draft = search::lowest(&self.lowered.problem, forwards, self.effort);
        Ok(self.checked(draft, None)?.map(|solution| solution.limit))
    }

    /// Plans at about `count` limits, from the highest peak down to the lowest. Each has a lower
    /// peak and a longer delay than the one before.
    pub fn frontier(&self, forwards: u64, count: u64) -> Result<Vec<Solution>, Violation> {
        let Some(top) = self.within(Bytes::MAX, forwards)? else { return Ok(Vec::new()) };
        let lowest = self.lowest(forwards)?;
        let bottom = lowest.as_ref().map_or(self.problem.lower_bound(), |it| it.limit);
        let mut found = Vec::new();
        for index in 1..count {
            found.extend(self.within(bottom + top.limit.above(bottom) / count * index, forwards)?);
        }
        found.extend([top].into_iter().chain(lowest));
        found.sort_by_key(|it| (it.outcome.delay, it.outcome.peak));
        found.dedup_by(|slower, faster| slower.outcome.peak >= faster.outcome.peak);
        Ok(found)
    }

    /// Takes a lossy plan in place of `exact` if one is clearly faster.
    fn finish(&self, exact: Option<Draft>, limit: Option<Bytes>) -> Found {
        let lossy = exact.as_ref().filter(|it| it.cost > Nanos::ZERO).and_then(|exact| {
            // Exact gradients are worth a little time.
            let (limit, to_beat) = (limit.unwrap_or(exact.peak), exact.cost - exact.cost / 8);
            lossy::solve(&self.lowered.problem, limit, to_beat, self.effort)
        });
        self.checked(exact, lossy)
    }

    fn checked(&self, exact: Option<Draft>, lossy: Option<lossy::Choice>) -> Found {
        let Some(exact) = exact else { return Ok(None) };
        let (rest, draft, stored) = match &lossy {
            Some(choice) => (&choice.rest, &choice.draft, &choice.stored[..]),
            None => (&self.lowered.problem, &exact, &[][..]),
        };
        let plan = Plan::new(self.problem, self.lowered.lift(rest, &draft.replays, stored));
        let outcome = check(self.problem, &plan)?;
        if outcome.peak > draft.peak {
            return Err(Violation::OverLimit { peak: outcome.peak, limit: draft.peak });
        }
        Ok(Some(Solution { plan, outcome, limit: draft.peak, exact }))
    }
}
