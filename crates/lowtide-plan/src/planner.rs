//! The planner's entry points. Each has a bound on its work, and every plan that leaves here has
//! passed the checker.

use lowtide_units::{Bytes, Nanos};

use crate::check::{Outcome, Violation, check};
use crate::lossy;
use crate::lowered::Lowered;
use crate::plan::Plan;
use crate::problem::Problem;
use crate::search::{Draft, Effort, Search};
use crate::work::{Work, bounded};

/// What writing out and checking a plan takes, for each event and each replay.
const CHECK_STEPS: u64 = 70;
/// A floor leaves this part of the iteration's growth to spare. Costs are measured, so another run
/// plans a little differently.
const FLOOR_MARGIN: u64 = 200;

/// A checked plan.
#[derive(Clone, Debug)]
pub struct Solution {
    /// What to do.
    pub plan: Plan,
    /// What the checker measured.
    pub outcome: Outcome,
    /// The limit that the planner needs for it, which may be a little above the peak.
    pub limit: Bytes,
    /// The search gave some limit up at its bound, so a much better plan may exist.
    pub was_cut_short: bool,
    /// The best exact plan, which a later search can start from.
    exact: Draft,
}

impl Solution {
    /// Leaves those of which each has a lower peak and a longer delay than the one before.
    pub fn keep_best(all: &mut Vec<Solution>) {
        all.sort_by_key(|it| (it.outcome.delay, it.outcome.peak));
        all.dedup_by(|slower, faster| slower.outcome.peak >= faster.outcome.peak);
    }
}

/// Why a search has no answer. That there is no plan is an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    /// A fault of the planner's.
    #[error("the checker rejected a plan: {0}")]
    Rejected(#[from] Violation),
    /// The [host](crate::set_host) asked it to stop.
    #[error("the search for a plan was interrupted")]
    Interrupted,
}

type Found = Result<Option<Solution>, PlanError>;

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
        self.run(self.effort.steps(), |it| {
            self.finish(it, Some(limit), || it.solve(limit, forwards))
        })
    }

    /// The plan found with the lowest peak, unless the problem
    /// [is too long](Problem::is_too_long_to_search).
    pub fn lowest(&self, forwards: u64) -> Found {
        self.run(self.effort.steps(), |it| self.finish(it, None, || it.lowest(forwards)))
    }

    /// Improves on a solution to the same problem, within `limit` or that solution's own.
    pub fn polish(&self, start: &Solution, limit: Option<Bytes>) -> Found {
        let limit = limit.map_or(start.exact.peak, |limit| limit.max(start.limit));
        let polished = self.run(self.effort.steps(), |it| {
            self.finish(it, Some(limit), || it.polish(limit, Some(&start.exact)))
        });
        Ok(polished?.or_else(|| Some(start.clone())))
    }

    /// False only if [`Planner::within`] would find no plan, however long it searched.
    pub fn fits(&self, limit: Bytes, forwards: u64) -> Result<bool, PlanError> {
        self.run(self.effort.steps() / 4, |it| {
            let most_cost = it.problem.forward_cost().saturating_mul(forwards);
            let is_found =
                || it.any(limit, most_cost, it.tactics()).or_else(|| it.undercut(limit, forwards));
            Ok(limit >= it.problem.lower_bound()
                && (is_found().is_some() || it.work.was_cut_short()))
        })
    }

    /// The least limit found at which [`Planner::within`] plans each of `problems`, with exact forms
    /// alone. The most demanding should come first. `None` if the search confirmed no limit.
    pub fn floor(problems: &[&Problem], forwards: u64) -> Result<Option<Bytes>, PlanError> {
        let search = |work: &Work| {
            let mut floor = Bytes::ZERO;
            for (index, problem) in problems.iter().enumerate() {
                let planner = Planner::new(problem, Effort::Quick);
                let later = (problems.len() - 1 - index) as u64;
                let confirmed = work.at_most(work.left() / (4 + later) * 4, || {
                    planner.floor_from(planner.search(work), floor, forwards)
                });
                let Some(limit) = confirmed? else { return Ok(None) };
                floor = limit;
            }
            Ok(Some(floor))
        };
        bounded(Effort::Quick.steps() / 4 * 7, search).ok_or(PlanError::Interrupted)?
    }

    /// Greed can fail at a limit above one that it has held, so the limit itself is tried.
    fn floor_from(
        &self,
        search: Search,
        least: Bytes,
        forwards: u64,
    ) -> Result<Option<Bytes>, Violation> {
        let (work, most_cost) =
            (search.work, search.problem.forward_cost().saturating_mul(forwards));
        let confirm = |limit: Bytes| {
            let is_possible = limit >= search.problem.lower_bound();
            Some((limit, is_possible.then(|| search.any(limit, most_cost, search.tactics()))??))
        };
        let confirmed = work.at_most(work.left() / 3, || confirm(least)).or_else(|| {
            let best = work.at_most(work.left() / 3 * 2, || search.lowest_greedy(forwards))?;
            let (lowest, margin) = (best.peak.max(least), search.growth(&best) / FLOOR_MARGIN);
            let doubled = |times: u32| lowest + margin * (1 << times);
            (0..8).find_map(|times| confirm(doubled(times)))
        });
        let Some((limit, draft)) = confirmed else { return Ok(None) };
        self.checked(work, draft, None).map(|_| Some(limit))
    }

    /// Plans at about `count` limits, from the highest peak down to the lowest. Each has a lower
    /// peak and a longer delay than the one before.
    pub fn frontier(&self, forwards: u64, count: u64) -> Result<Vec<Solution>, PlanError> {
        self.run(self.effort.steps() / 2 * 5, |it| {
            let within = |limit| self.finish(it, Some(limit), || it.solve(limit, forwards));
            let Some(top) = within(Bytes::MAX)? else { return Ok(Vec::new()) };
            let lowest = || self.finish(it, None, || it.lowest(forwards));
            let lowest = it.work.at_most(self.effort.steps(), lowest)?;
            let bottom = lowest.as_ref().map_or(self.problem.lower_bound(), |it| it.limit);
            let mut found = Vec::new();
            // The high limits are the quick ones, and leave what they do not use to the others.
            for index in (1..count).rev() {
                let limit = bottom + top.limit.above(bottom) / count * index;
                found.extend(it.work.at_most(it.work.left() / index, || within(limit))?);
            }
            found.extend([top].into_iter().chain(lowest));
            Solution::keep_best(&mut found);
            Ok(found)
        })
    }

    fn search<'w>(&'w self, work: &'w Work<'w>) -> Search<'w> {
        Search { problem: &self.lowered.problem, effort: self.effort, work }
    }

    fn run<T: Send>(
        &self,
        steps: u64,
        search: impl Fn(Search) -> Result<T, Violation> + Sync,
    ) -> Result<T, PlanError> {
        Ok(bounded(steps, |work| search(self.search(work))).ok_or(PlanError::Interrupted)??)
    }

    /// Takes a lossy plan in place of the `exact` one if it is clearly faster.
    fn finish(
        &self,
        search: Search,
        limit: Option<Bytes>,
        exact: impl FnOnce() -> Option<Draft>,
    ) -> Result<Option<Solution>, Violation> {
        let share = if search.problem.storables.is_empty() { 1 } else { 2 };
        let Some(exact) = search.work.at_most(search.work.left() / share, exact) else {
            return Ok(None);
        };
        // Exact gradients are worth a little time.
        let (limit, to_beat) = (limit.unwrap_or(exact.peak), exact.cost - exact.cost / 8);
        let lossy = (to_beat > Nanos::ZERO).then(|| lossy::solve(search, limit, to_beat));
        self.checked(search.work, exact, lossy.flatten()).map(Some)
    }

    fn checked(
        &self,
        work: &Work,
        exact: Draft,
        lossy: Option<lossy::Choice>,
    ) -> Result<Solution, Violation> {
        let (rest, draft, stored) = match &lossy {
            Some(choice) => (&choice.rest, &choice.draft, &choice.stored[..]),
            None => (&self.lowered.problem, &exact, &[][..]),
        };
        work.spend(CHECK_STEPS * draft.replays.iter().map(|ops| 1 + ops.len() as u64).sum::<u64>());
        let plan = Plan::new(self.problem, self.lowered.lift(rest, &draft.replays, stored));
        let outcome = check(self.problem, &plan)?;
        if outcome.peak > draft.peak {
            return Err(Violation::OverLimit { peak: outcome.peak, limit: draft.peak });
        }
        let (limit, was_cut_short) = (draft.peak, work.was_cut_short());
        Ok(Solution { plan, outcome, limit, was_cut_short, exact })
    }
}
