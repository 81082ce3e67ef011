//! Picks the value that is cheapest to lose.
//!
//! The score follows Dynamic Tensor Rematerialization (Kirisame et al.): the cost of the absent
//! values around a candidate, over its bytes and the time until it is needed. Counting the absent
//! neighbours is what spaces the survivors out as checkpoints.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use lowtide_units::Nanos;

use crate::graph::{Graph, OpId, Position, ValueId};
use crate::machine::Machine;

/// A walk stops after this many ops, so that a score takes bounded time.
const LONGEST_WALK: u32 = 96;
/// With this many ops between two candidates, all of them are taken to be absent without a walk.
const LONG_GAP: u64 = 64;
/// What a score takes besides its walks, and what a place in the queue takes.
const SCORE_STEPS: u64 = 20;
const QUEUE_STEPS: u64 = 2;
/// A value that nothing absent depends on is only insurance against later evictions.
const INSURANCE: f64 = 0.25;

/// A queue of candidates whose scores are allowed to go a little stale. Each joins it with a
/// lower bound, and is scored only if that comes to the front.
#[derive(Debug, Default)]
pub(crate) struct Evictor {
    /// Scores are not negative, so their bits sort as they do.
    queue: BinaryHeap<Reverse<(u64, ValueId)>>,
    changes_left: usize,
    walk: Walk,
}

impl Evictor {
    /// The candidate with the lowest score.
    pub fn choose<M: Machine>(&mut self, machine: &mut M) -> Option<ValueId> {
        let arrivals = machine.locks().0.arrivals.replace(Vec::new());
        let graph = machine.graph();
        match arrivals.filter(|new| new.len() < self.changes_left && !self.queue.is_empty()) {
            Some(arrivals) => {
                self.changes_left -= arrivals.len() + 1;
                for value in arrivals.into_iter().filter(|&value| graph.is_candidate(value)) {
                    self.queue.push(Reverse((least_score(machine, value), value)));
                }
            }
            None => {
                self.changes_left = graph.candidates.len() / machine.renews_every();
                let scored = graph.candidates.iter().map(|&(_, v)| (least_score(machine, v), v));
                self.queue = scored.map(Reverse).collect();
            }
        }
        while let Some(Reverse((stale, value))) = self.queue.pop() {
            if !graph.is_candidate(value) {
                continue;
            }
            let score = self.score(machine, value);
            if score <= stale || self.queue.peek().is_none_or(|next| score <= next.0.0) {
                return Some(value);
            }
            self.queue.push(Reverse((score, value)));
        }
        None
    }

    /// Lower is better to evict.
    pub fn score<M: Machine>(&mut self, machine: &M, value: ValueId) -> u64 {
        let graph = machine.graph();
        let Some(producer) = graph[value].producer() else { return u64::MAX };
        let here = (graph[producer].position, graph[producer].clock);
        let place = |&(position, value): &(Position, ValueId)| {
            (position, graph[value].producer().map_or(Nanos::ZERO, |op| graph[op].clock))
        };
        let before = graph.candidates.range(..(here.0, value)).next_back();
        let before = before.map_or(graph.origin, place);
        let after = graph.candidates.range((here.0, value)..).find(|next| next.1 != value);

        let upstream = if here.0.since(before.0) > LONG_GAP {
            here.1 - before.1
        } else {
            self.walk.start();
            self.walk.upstream(graph, producer)
        };
        let own = machine.distance(value);
        self.walk.start();
        let downstream = match after.filter(|next| next.0.since(here.0) > LONG_GAP) {
            Some(next) => {
                self.walk.nearest = machine.distance(next.1);
                Some(place(next).1 - here.1)
            }
            None => self.walk.downstream(machine, value),
        };

        machine.note_steps(SCORE_STEPS + std::mem::take(&mut self.walk.steps));
        let weight = if own.is_none() && downstream.is_none() { INSURANCE } else { 1.0 };
        let distance = own.or(self.walk.nearest).map_or(f64::from(u32::MAX), |d| d as f64 + 1.0);
        let downstream = downstream.unwrap_or_default().0 as f64;
        let cost = upstream.0 as f64 + machine.downstream_weight() * downstream;
        (weight * (cost + 1.0) / (graph[value].bytes().0 as f64 * distance)).to_bits()
    }
}

/// The score without any absent neighbours. It takes no walk, and rules out most small values.
fn least_score<M: Machine>(machine: &M, value: ValueId) -> u64 {
    machine.note_steps(QUEUE_STEPS);
    let graph = machine.graph();
    let Some((op, distance)) = graph[value].producer().zip(machine.distance(value)) else {
        return 0;
    };
    let cost = graph[op].cost.0 as f64;
    ((cost + 1.0) / (graph[value].bytes().0 as f64 * (distance as f64 + 1.0))).to_bits()
}

/// A bounded search through absent values. Its depth is bounded too, so it may recurse.
#[derive(Debug, Default)]
struct Walk {
    /// For each op: the walk that last visited it, and whether it led to a needed value.
    visited: Vec<(u64, bool)>,
    number: u64,
    ops_left: u32,
    /// The ops looked at, in this walk and earlier ones.
    steps: u64,
    /// The least distance to a needed value that the walk came across.
    nearest: Option<u64>,
}

impl Walk {
    fn start(&mut self) {
        self.number += 1;
        self.ops_left = LONGEST_WALK;
        self.nearest = None;
    }

    fn visit(&mut self, op: OpId) -> bool {
        if op.index() >= self.visited.len() {
            self.visited.resize(op.index() + 1, (0, false));
        }
        self.steps += 1;
        let fresh = self.visited[op.index()].0 != self.number && self.ops_left > 0;
        if fresh {
            self.visited[op.index()] = (self.number, false);
            self.ops_left -= 1;
        }
        fresh
    }

    /// The cost of running `op` and making its absent inputs.
    fn upstream(&mut self, graph: &Graph, op: OpId) -> Nanos {
        if !self.visit(op) {
            return Nanos::ZERO;
        }
        let absent = graph[op].operands().map(|id| &graph[id]).filter(|v| !v.is_resident());
        let producers = absent.filter_map(|value| value.producer());
        graph[op].cost + producers.map(|producer| self.upstream(graph, producer)).sum()
    }

    /// The cost of the absent, needed values that are made from `value`; `None` if there are none.
    fn downstream<M: Machine>(&mut self, machine: &M, value: ValueId) -> Option<Nanos> {
        let graph = machine.graph();
        let mut total = None;
        for op in graph[value].readers().take(LONGEST_WALK as usize) {
            if !self.visit(op) {
                if self.ops_left == 0 || self.visited[op.index()].1 {
                    total.get_or_insert(Nanos::ZERO);
                }
                continue;
            }
            let mut beyond = None;
            for output in graph[op].results().filter(|&output| machine.is_in_play(output)) {
                let distance = machine.distance(output);
                self.nearest = self.nearest.into_iter().chain(distance).min();
                if !graph[output].is_resident()
                    && let Some(cost) =
                        self.downstream(machine, output).or(distance.map(|_| Nanos::ZERO))
                {
                    *beyond.get_or_insert(Nanos::ZERO) += cost;
                }
            }
            if let Some(cost) = beyond {
                self.visited[op.index()].1 = true;
                *total.get_or_insert(Nanos::ZERO) += cost + graph[op].cost;
            }
        }
        total
    }
}
