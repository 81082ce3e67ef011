//! Chooses which values to store rounded, in place of keeping or recomputing them.
//!
//! A rounded copy serves the steps that need its value, but never a replay, whose results must be
//! exact. So rounding a value takes its needs out of the problem, and puts a small fixed load in.
//! The search tries a few sets of values, and plans and checks what each leaves.

use std::cmp::Reverse;

use crate::graph::{ValueId, ValueMap};
use crate::problem::Problem;
use crate::search::{Effort, Solution, greedy_best, polish, sketch};

/// The sets tried are the first sixteenths of a few orders.
const PARTS: usize = 16;

/// A value that may be stored rounded.
#[derive(Clone, Copy, Debug)]
pub struct Roundable {
    /// The exact value.
    pub value: ValueId,
    /// The step that first offers it. The copy is made as the step before ends.
    pub step: usize,
    /// The size of the copy.
    pub bytes: u64,
    /// What it takes to make the copy, and again each time to restore from it.
    pub cost: u64,
}

/// What is left to plan once `chosen` are rounded, and what the rounding costs.
pub fn after_rounding(problem: &Problem, chosen: &[Roundable]) -> (Problem, u64) {
    let mut rest = problem.clone();
    let (mut copies, mut last_need) =
        (ValueMap::<Option<Roundable>>::default(), ValueMap::default());
    for copy in chosen {
        (copies[copy.value], last_need[copy.value]) = (Some(*copy), copy.step);
    }
    let mut cost: u64 = chosen.iter().map(|copy| copy.cost).sum();
    for (now, step) in rest.steps.iter_mut().enumerate() {
        step.needs.retain(|&value| {
            let Some(copy) = copies[value].filter(|copy| copy.step <= now) else { return true };
            (cost, last_need[value]) = (cost + copy.cost, now);
            false
        });
        // What a step gets from a copy is not the value, so the planner cannot keep it.
        let is_exact = |value: &ValueId| copies[*value].is_none_or(|copy| now <= copy.step);
        step.offers.retain(is_exact);
        step.losses.retain(is_exact);
    }
    let mut changes = vec![(0, 0); rest.steps.len() + 1];
    for copy in chosen {
        changes[copy.step.saturating_sub(1)].0 += copy.bytes;
        changes[last_need[copy.value]].1 += copy.bytes;
    }
    let mut load = 0;
    for (step, (arriving, leaving)) in rest.steps.iter_mut().zip(changes) {
        step.idle += load;
        step.busy += load + arriving;
        load = load + arriving - leaving;
    }
    (rest, cost)
}

/// A plan within `limit` that rounds some of `options`, if one is found that costs under `to_beat`.
pub fn solve_rounding(
    problem: &Problem,
    options: &[Roundable],
    limit: u64,
    to_beat: u64,
    effort: Effort,
) -> Option<Solution> {
    if options.is_empty() {
        return None;
    }
    // A sketch that is somewhat dearer may still win once it is polished.
    let mut search =
        Search { problem, limit, to_beat: to_beat.saturating_add(to_beat / 2), best: None };
    for order in orders(problem, options) {
        search.try_prefixes(&order);
    }
    let (chosen, quick) = search.best?;
    let (rest, cost) = after_rounding(problem, &chosen);
    let quick = greedy_best(&rest, limit, quick.outcome.cost).unwrap_or(quick);
    let polished = polish(&rest, limit, Some(&quick.plan), effort);
    let mut best = polished.filter(|it| it.outcome.cost <= quick.outcome.cost).unwrap_or(quick);
    chosen.iter().for_each(|copy| best.plan.rounded[copy.value] = true);
    best.outcome.cost += cost;
    (best.outcome.cost < to_beat).then_some(best)
}

/// The options that a step needs, from the most promising down, by three guesses.
fn orders(problem: &Problem, options: &[Roundable]) -> [Vec<Roundable>; 3] {
    let (graph, mut last_need) = (&problem.graph, ValueMap::<Option<usize>>::default());
    for (now, step) in problem.steps.iter().enumerate() {
        step.needs.iter().for_each(|&value| last_need[value] = Some(now));
    }
    let is_needed = |copy: &Roundable| last_need[copy.value].is_some_and(|it| it >= copy.step);
    // The earliest are held the longest.
    let earliest: Vec<_> = options.iter().copied().filter(is_needed).collect();
    // The latest leave their room to the replays of the rest.
    let latest = earliest.iter().rev().copied().collect();
    let mut dearest = earliest.clone();
    dearest.sort_by_key(|copy| {
        let cost = graph[copy.value].producer().map_or(0, |op| graph[op].cost);
        Reverse(cost.saturating_mul(16) / copy.cost.max(1))
    });
    [earliest, latest, dearest]
}

struct Search<'a> {
    problem: &'a Problem,
    limit: u64,
    to_beat: u64,
    best: Option<(Vec<Roundable>, Solution)>,
}

impl Search<'_> {
    fn try_prefixes(&mut self, order: &[Roundable]) {
        // If rounding alone is enough, as little is rounded as will do.
        let counts: Vec<_> = (1..=order.len()).collect();
        let needs_replays = |&count: &usize| {
            sketch(&after_rounding(self.problem, &order[..count]).0, self.limit, 0).is_none()
        };
        let enough = &order[..order.len().min(counts.partition_point(needs_replays) + 1)];
        self.attempt(enough);

        let prefix = |parts: usize| &enough[..enough.len() * parts.min(PARTS) / PARTS];
        let mut center = PARTS;
        for parts in [PARTS * 3 / 4, PARTS / 2, PARTS / 4] {
            center = if self.attempt(prefix(parts)) { parts } else { center };
        }
        for stride in [PARTS / 8, PARTS / 16] {
            let sides = [center - stride, center + stride].into_iter().filter(|&it| it < PARTS);
            center = sides.filter(|&it| self.attempt(prefix(it))).max().unwrap_or(center);
        }
    }

    /// Returns whether rounding `chosen` is the best so far.
    fn attempt(&mut self, chosen: &[Roundable]) -> bool {
        let (rest, cost) = after_rounding(self.problem, chosen);
        let most = self.to_beat.checked_sub(cost + 1).filter(|_| !chosen.is_empty());
        let Some(solution) = most.and_then(|most| sketch(&rest, self.limit, most)) else {
            return false;
        };
        self.to_beat = cost + solution.outcome.cost;
        self.best = Some((chosen.to_vec(), solution));
        true
    }
}
