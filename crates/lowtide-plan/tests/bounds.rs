//! Searches stop at their bound, or when the host says so. The host is the process's, so these
//! tests have a program of their own.

use std::cell::Cell;

use lowtide_plan::sequence::{self, SequenceOp};
use lowtide_plan::*;

/// A search is polled once in three million steps, and one plan may take sixty million.
const POLLS_OF_A_PLAN: u64 = 21;

thread_local! {
    static POLLS: Cell<u64> = const { Cell::new(0) };
    static STOP_AT: Cell<u64> = const { Cell::new(u64::MAX) };
}

/// What `search` returns, and how often it polled the host.
fn polled<T>(stop_at: u64, search: impl FnOnce() -> T) -> (T, u64) {
    set_host(|search| search(&|| POLLS.replace(POLLS.get() + 1) + 1 == STOP_AT.get()));
    STOP_AT.set(stop_at);
    (search(), POLLS.take())
}

/// Forward and backward through a chain. Near its lower bound, replays grow with the square of it.
fn chain(layers: usize) -> Problem {
    let op = |index: usize, inputs| SequenceOp { cost: 1 + index as u64 % 7, bytes: 100, inputs };
    let forward = (0..layers).map(|it| op(it, it.checked_sub(1).into_iter().collect()));
    let backward = (0..layers).map(|it| op(it, vec![layers + it - 1, layers - 1 - it]));
    sequence::problem(&forward.chain(backward).collect::<Vec<_>>()).unwrap()
}

#[test]
fn a_search_that_meets_its_bound_returns_its_best_plan() {
    let problem = chain(5000);
    let (found, polls) = polled(0, || Planner::new(&problem, Effort::Quick).lowest(1000));
    let solution = found.unwrap().unwrap();
    assert!(solution.was_cut_short && polls <= POLLS_OF_A_PLAN, "{polls} polls");
    assert!(solution.limit < problem.lower_bound() * 50, "{}", solution.limit);
}

#[test]
fn a_floor_that_was_cut_short_has_a_plan() {
    let problem = chain(5000);
    let (floor, polls) = polled(0, || Planner::floor(&[&problem, &problem], 64));
    assert!(polls <= POLLS_OF_A_PLAN * 7 / 4, "{polls} polls");
    let planner = Planner::new(&problem, Effort::Quick);
    assert!(planner.within(floor.unwrap().unwrap(), 64).unwrap().is_some());
}

#[test]
fn a_limit_is_not_refused_for_lack_of_steps() {
    let problem = chain(5000);
    let planner = Planner::new(&problem, Effort::Quick);
    assert_eq!(planner.fits(problem.lower_bound(), u64::MAX), Ok(true));
    assert_eq!(planner.fits(problem.lower_bound() / 2, u64::MAX), Ok(false));
}

#[test]
fn an_interrupted_search_gives_no_answer() {
    let problem = chain(5000);
    let (planner, limit) = (Planner::new(&problem, Effort::Normal), problem.lower_bound());
    let searches: [&dyn Fn() -> Option<PlanError>; 5] = [
        &|| planner.lowest(3).err(),
        &|| planner.within(limit, 64).err(),
        &|| planner.fits(limit, 64).err(),
        &|| planner.frontier(3, 12).err(),
        &|| Planner::floor(&[&problem], 16).err(),
    ];
    for search in searches {
        assert_eq!(polled(1, search), (Some(PlanError::Interrupted), 1));
    }
}
