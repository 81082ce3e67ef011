//! Plans by simulating the running policy with full knowledge of the future.

use lowtide_units::{Bytes, Nanos};

use crate::graph::{Graph, Locks, OpId, Residence, ValueId, ValueMap};
use crate::machine::Machine;
use crate::problem::Problem;
use crate::replay::Replayer;
use crate::work::Work;

/// One way to be greedy. No single one is best on every graph.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tactic {
    /// A value that no event needs is kept as a checkpoint if at least this many ops read it.
    pub spare_readers: usize,
    /// See [`Machine::downstream_weight`].
    pub downstream_weight: f64,
}

/// What it takes to simulate an event, and a replay.
const EVENT_STEPS: u64 = 30;
const RUN_STEPS: u64 = 50;
/// With more ops than this, scores are renewed less often. That costs such plans next to nothing.
const MANY_OPS: usize = 2000;

pub(crate) enum GaveUp {
    /// The limit was passed, or the replays cost too much.
    OutOfReach,
    OutOfSteps,
}

/// The ops to run again before each event.
pub(crate) fn simulate(
    problem: &Problem,
    limit: Bytes,
    most_cost: Nanos,
    tactic: Tactic,
    work: &Work,
) -> Result<Vec<Vec<OpId>>, GaveUp> {
    if work.is_spent() {
        return Err(GaveUp::OutOfSteps);
    }
    work.spend(EVENT_STEPS * problem.events.len() as u64);
    let mut sim = Simulation::new(problem, limit, most_cost, tactic, work);
    let mut expiring = vec![Vec::new(); problem.events.len()];
    for value in problem.graph.values() {
        expiring[sim.last_useful[value]].push(value);
    }
    let mut replayer = Replayer::default();
    for (now, event) in problem.events.iter().enumerate() {
        sim.now = now;
        for &value in &event.released {
            let residence =
                if sim.useful_from(value, now) { Residence::Private } else { Residence::Absent };
            sim.graph.set_residence(value, residence);
        }
        event.lost.iter().for_each(|&value| sim.graph.set_residence(value, Residence::Absent));
        sim.base = event.idle;
        replayer.restore(&mut sim, &event.needs)?;
        for &value in &event.needs {
            sim.needed_at[value].pop();
        }
        for &value in event.needs.iter().chain(&event.makes) {
            sim.graph.set_residence(value, Residence::Shared);
            sim.is_made[value] = true;
        }
        for &value in &expiring[now] {
            if sim.graph[value].is_freeable() {
                sim.evict(value)?;
            }
        }
        sim.base = event.busy;
        if !replayer.make_room(&mut sim, Bytes::ZERO)? {
            return Err(GaveUp::OutOfReach);
        }
    }
    Ok(sim.replays)
}

struct Simulation<'a> {
    work: &'a Work<'a>,
    graph: Graph,
    tactic: Tactic,
    limit: Bytes,
    cost_left: Nanos,
    now: usize,
    base: Bytes,
    /// The events still to come that need each value, nearest last.
    needed_at: ValueMap<Vec<usize>>,
    /// The last event that needs each value or anything made from it.
    last_useful: ValueMap<usize>,
    is_made: ValueMap<bool>,
    replays: Vec<Vec<OpId>>,
}

impl<'a> Simulation<'a> {
    fn new(
        problem: &Problem,
        limit: Bytes,
        cost_left: Nanos,
        tactic: Tactic,
        work: &'a Work<'a>,
    ) -> Self {
        let graph = problem.graph.clone();
        let mut needed_at = ValueMap::<Vec<usize>>::default();
        let mut last_useful = ValueMap::<usize>::default();
        for (now, event) in problem.events.iter().enumerate().rev() {
            for &value in &event.needs {
                needed_at[value].push(now);
                last_useful[value] = last_useful[value].max(now);
            }
        }
        for op in graph.ops().rev() {
            let last = graph[op].results().map(|value| last_useful[value]).max().unwrap_or(0);
            for input in graph[op].operands() {
                last_useful[input] = last_useful[input].max(last);
            }
        }
        let replays = vec![Vec::new(); problem.events.len()];
        Self {
            work,
            graph,
            tactic,
            limit,
            cost_left,
            now: 0,
            base: Bytes::ZERO,
            needed_at,
            last_useful,
            is_made: ValueMap::default(),
            replays,
        }
    }

    fn useful_from(&self, value: ValueId, event: usize) -> bool {
        let is_spare = self.graph[value].readers().len() >= self.tactic.spare_readers;
        self.last_useful[value] >= event && (is_spare || !self.needed_at[value].is_empty())
    }
}

impl Machine for Simulation<'_> {
    type Error = GaveUp;

    fn graph(&self) -> &Graph {
        &self.graph
    }

    fn locks(&mut self) -> Locks<'_> {
        self.graph.locks()
    }

    fn excess(&mut self, need: Bytes) -> Result<Bytes, GaveUp> {
        if self.work.is_spent() {
            return Err(GaveUp::OutOfSteps);
        }
        Ok((self.base + self.graph.private_bytes() + need).above(self.limit))
    }

    fn distance(&self, value: ValueId) -> Option<u64> {
        self.needed_at[value].last().map(|&event| (event - self.now) as u64)
    }

    fn is_in_play(&self, value: ValueId) -> bool {
        self.is_made[value] && self.last_useful[value] >= self.now
    }

    fn downstream_weight(&self) -> f64 {
        self.tactic.downstream_weight
    }

    fn renews_every(&self) -> usize {
        if self.graph.ops().len() > MANY_OPS { 2 } else { 8 }
    }

    fn note_steps(&self, steps: u64) {
        self.work.spend(steps);
    }

    fn worth_keeping(&self, value: ValueId) -> bool {
        self.useful_from(value, self.now + 1)
    }

    fn evict(&mut self, value: ValueId) -> Result<(), GaveUp> {
        self.graph.set_residence(value, Residence::Absent);
        Ok(())
    }

    fn run(&mut self, id: OpId, consumed: &[ValueId]) -> Result<(), GaveUp> {
        let op = self.graph[id].clone();
        let copied = op.inputs.iter().filter(|i| i.overwritten && !consumed.contains(&i.value));
        let copied: Bytes = copied.map(|input| self.graph[input.value].bytes()).sum();
        if self.excess(op.growth + copied)? > Bytes::ZERO || op.cost > self.cost_left {
            return Err(GaveUp::OutOfReach);
        }
        self.work.spend(RUN_STEPS);
        self.cost_left -= op.cost;
        self.replays[self.now].push(id);
        consumed.iter().for_each(|&value| self.graph.set_residence(value, Residence::Absent));
        for value in op.results() {
            if !self.graph[value].is_resident() {
                self.graph.set_residence(value, Residence::Private);
            }
        }
        Ok(())
    }
}
