//! Chooses which values to store in a form that is not exact.
//!
//! Such a copy serves the events that need its value, but never a replay. So storing a value takes
//! its needs out of the problem, and puts a small fixed load in. The search tries a few sets of
//! values, and plans what each leaves.

use std::cmp::Reverse;

use lowtide_units::{Bytes, Nanos};

use crate::graph::{ValueId, ValueMap};
use crate::problem::{Problem, Storable};
use crate::search::{Draft, Search};

/// The sets tried are the first sixteenths of a few orders.
const PARTS: usize = 16;
/// What it takes to copy a problem, for each event.
const COPY_STEPS: u64 = 25;

/// Some values to store, and the plan for the problem that they leave.
pub(crate) struct Choice {
    pub stored: Vec<Storable>,
    pub rest: Problem,
    pub draft: Draft,
}

/// What is left to plan once `stored` are, and what storing and loading them costs.
fn after_storing(search: Search, stored: &[Storable]) -> (Problem, Nanos) {
    let mut rest = search.problem.clone();
    search.work.spend(COPY_STEPS * rest.events.len() as u64);
    let (mut copies, mut last_need) =
        (ValueMap::<Option<Storable>>::default(), ValueMap::default());
    for copy in stored {
        (copies[copy.value], last_need[copy.value]) = (Some(*copy), copy.event);
    }
    let mut cost: Nanos = stored.iter().map(|copy| copy.store_cost).sum();
    for (now, event) in rest.events.iter_mut().enumerate() {
        event.needs.retain(|&value| {
            let Some(copy) = copies[value].filter(|copy| copy.event <= now) else { return true };
            (cost, last_need[value]) = (cost + copy.load_cost, now);
            false
        });
        // What an event gets from a copy is not the value, so a plan cannot keep it.
        let is_exact = |value: &ValueId| copies[*value].is_none_or(|copy| now <= copy.event);
        event.released.retain(is_exact);
        event.lost.retain(is_exact);
    }
    let mut changes = vec![(Bytes::ZERO, Bytes::ZERO); rest.events.len()];
    for copy in stored {
        changes[copy.event - 1].0 += copy.bytes;
        changes[last_need[copy.value]].1 += copy.bytes;
    }
    let mut load = Bytes::ZERO;
    for (event, (arriving, leaving)) in rest.events.iter_mut().zip(changes) {
        event.idle += load;
        event.busy += load + arriving;
        load = load + arriving - leaving;
    }
    (rest, cost)
}

/// A choice among the problem's storables, if one is found within `limit` that costs under `to_beat`.
pub(crate) fn solve(search: Search, limit: Bytes, to_beat: Nanos) -> Option<Choice> {
    let Search { problem, work, .. } = search;
    if problem.storables.is_empty() {
        return None;
    }
    // A sketch that is somewhat dearer may still win once it is polished.
    let mut prefixes = Prefixes { search, limit, to_beat: to_beat + to_beat / 2, best: None };
    work.at_most(work.left() / 4 * 3, || {
        orders(problem).iter().for_each(|order| prefixes.try_prefixes(order));
    });
    let (stored, quick) = prefixes.best?;
    let (rest, cost) = after_storing(search, &stored);
    let search = Search { problem: &rest, ..search };
    let quick = search.greedy_best(limit, quick.cost).unwrap_or(quick);
    let polished = search.polish(limit, Some(&quick));
    let draft = polished.filter(|it| it.cost <= quick.cost).unwrap_or(quick);
    (draft.cost + cost < to_beat).then_some(Choice { stored, rest, draft })
}

/// The storables that an event needs, from the most promising down, by three guesses.
fn orders(problem: &Problem) -> [Vec<Storable>; 3] {
    let (graph, mut last_need) = (&problem.graph, ValueMap::<Option<usize>>::default());
    for (now, event) in problem.events.iter().enumerate() {
        event.needs.iter().for_each(|&value| last_need[value] = Some(now));
    }
    let is_needed = |copy: &Storable| last_need[copy.value].is_some_and(|it| it >= copy.event);
    // The earliest are held the longest.
    let earliest: Vec<_> = problem.storables.iter().copied().filter(is_needed).collect();
    // The latest leave their room to the replays of the rest.
    let latest = earliest.iter().rev().copied().collect();
    let mut dearest = earliest.clone();
    dearest.sort_by_key(|copy| {
        let cost = graph[copy.value].producer().map_or(Nanos::ZERO, |op| graph[op].cost);
        Reverse(cost.saturating_mul(16) / copy.store_cost.0.max(1))
    });
    [earliest, latest, dearest]
}

struct Prefixes<'a> {
    search: Search<'a>,
    limit: Bytes,
    to_beat: Nanos,
    best: Option<(Vec<Storable>, Draft)>,
}

impl Prefixes<'_> {
    fn try_prefixes(&mut self, order: &[Storable]) {
        // If storing alone is enough, as little is stored as will do.
        let counts: Vec<_> = (1..=order.len()).collect();
        let needs_replays = |&count: &usize| {
            self.search.work.is_spent() || {
                let (rest, _) = after_storing(self.search, &order[..count]);
                Search { problem: &rest, ..self.search }.sketch(self.limit, Nanos::ZERO).is_none()
            }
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

    /// Returns whether storing `stored` is the best so far.
    fn attempt(&mut self, stored: &[Storable]) -> bool {
        if stored.is_empty() || self.search.work.is_spent() {
            return false;
        }
        let (rest, cost) = after_storing(self.search, stored);
        let search = Search { problem: &rest, ..self.search };
        if cost >= self.to_beat {
            return false;
        }
        let Some(draft) = search.sketch(self.limit, self.to_beat - cost - Nanos(1)) else {
            return false;
        };
        self.to_beat = cost + draft.cost;
        self.best = Some((stored.to_vec(), draft));
        true
    }
}
