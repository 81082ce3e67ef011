//! Makes room, and makes absent values again, on any [`Machine`].

use std::collections::BinaryHeap;

use lowtide_units::Bytes;
use smallvec::SmallVec;

use crate::evict::Evictor;
use crate::graph::{Graph, OpId, ValueId, ValueMap};
use crate::machine::Machine;

/// What it takes to list an op of a replay, and to lock its inputs.
const LISTING_STEPS: u64 = 30;

/// The running policy: evicts when memory is short and replays on demand, without recursion.
#[derive(Debug, Default)]
pub struct Replayer {
    evictor: Evictor,
    /// How many ops of the replay in hand have yet to read each value.
    reads_left: ValueMap<u32>,
}

impl Replayer {
    /// Evicts until `need` more bytes fit. Returns whether they do.
    pub fn make_room<M: Machine>(
        &mut self,
        machine: &mut M,
        need: Bytes,
    ) -> Result<bool, M::Error> {
        while machine.excess(need)? > Bytes::ZERO {
            match self.evictor.choose(machine) {
                Some(value) => machine.evict(value)?,
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Makes all `targets` resident, running ops in the order of their first runs.
    pub fn restore<M: Machine>(
        &mut self,
        machine: &mut M,
        targets: &[ValueId],
    ) -> Result<(), M::Error> {
        if targets.iter().all(|&value| machine.graph()[value].is_resident()) {
            return Ok(());
        }
        targets.iter().for_each(|&value| machine.locks().lock(value));
        let result = self.ops_that_fit(machine, targets).and_then(|ops| self.run(machine, &ops));
        targets.iter().for_each(|&value| machine.locks().unlock(value));
        result
    }

    /// The ops to run. Inputs that would only wait in memory through the replay's own peak are
    /// evicted first, if that peak would not fit beside them.
    fn ops_that_fit<M: Machine>(
        &mut self,
        machine: &mut M,
        targets: &[ValueId],
    ) -> Result<Vec<OpId>, M::Error> {
        loop {
            let ops = missing_ops(machine.graph(), targets);
            if ops.is_empty() {
                return Ok(ops);
            }
            machine.note_steps(LISTING_STEPS * ops.len() as u64);
            let (peak_index, rise, input_bytes) = self.working_set(machine.graph(), &ops);
            let evictable = machine.graph().evictable_bytes().above(input_bytes);
            let mut short = machine.excess(rise)?.above(evictable);
            if short == Bytes::ZERO {
                return Ok(ops);
            }
            let graph = machine.graph();
            let peak_position = Some(graph[ops[peak_index]].position);
            let mut waiting: Vec<_> = ops[peak_index..]
                .iter()
                .flat_map(|&op| graph[op].operands())
                .filter(|&v| graph.is_candidate(v) && graph.position_of(v) > peak_position)
                .map(|value| (self.evictor.score(machine, value), value))
                .collect();
            if waiting.is_empty() {
                return Ok(ops);
            }
            waiting.sort_unstable();
            waiting.dedup();
            for (_, value) in waiting {
                if short > Bytes::ZERO {
                    short = short.above(machine.graph()[value].bytes());
                    machine.evict(value)?;
                }
            }
        }
    }

    /// If nothing is kept: the op at which memory is highest, how far above the start that is,
    /// and the evictable bytes among the values read.
    fn working_set(&mut self, graph: &Graph, ops: &[OpId]) -> (usize, Bytes, Bytes) {
        let mut input_bytes = Bytes::ZERO;
        for value in ops.iter().flat_map(|&op| graph[op].operands()) {
            self.reads_left[value] += 1;
            if self.reads_left[value] == 1 && graph.is_candidate(value) {
                input_bytes += graph[value].bytes();
            }
        }
        let (mut live, mut peak) = (0_i64, (0, 0_i64));
        for (index, &op) in ops.iter().enumerate() {
            let (mut during, mut change) = (live + graph[op].growth.0 as i64, 0);
            for input in &graph[op].inputs {
                self.reads_left[input.value] -= 1;
                let value = &graph[input.value];
                let ours = !value.is_resident() || value.is_freeable();
                if self.reads_left[input.value] == 0 && ours && !value.is_locked() {
                    change -= value.bytes().0 as i64;
                } else if input.overwritten {
                    during += value.bytes().0 as i64;
                }
            }
            for output in graph[op].results().filter(|&value| !graph[value].is_resident()) {
                if self.reads_left[output] > 0 || graph[output].is_locked() {
                    change += graph[output].bytes().0 as i64;
                }
            }
            if during > peak.1 {
                peak = (index, during);
            }
            live += change;
        }
        (peak.0, Bytes(peak.1 as u64), input_bytes)
    }

    fn run<M: Machine>(&mut self, machine: &mut M, ops: &[OpId]) -> Result<(), M::Error> {
        let inputs = |machine: &M, op: OpId| machine.graph()[op].inputs.clone();
        for &op in ops {
            inputs(machine, op).iter().for_each(|input| machine.locks().lock(input.value));
        }
        let mut result = Ok(());
        for &op in ops {
            inputs(machine, op).iter().for_each(|input| machine.locks().unlock(input.value));
            // After a failure the loop goes on, only to give back the locks.
            result = result.and_then(|()| self.run_one(machine, op));
        }
        result
    }

    fn run_one<M: Machine>(&mut self, machine: &mut M, op: OpId) -> Result<(), M::Error> {
        let is_finished = |machine: &M, id: ValueId| {
            let value = &machine.graph()[id];
            value.is_freeable() && !value.is_locked() && !machine.worth_keeping(id)
        };
        let inputs = machine.graph()[op].inputs.clone();
        let mut need = machine.graph()[op].growth;
        let mut consumed = SmallVec::<[ValueId; 1]>::new();
        for input in inputs.iter().filter(|input| input.overwritten) {
            if is_finished(machine, input.value) {
                consumed.push(input.value);
            } else {
                need += machine.graph()[input.value].bytes();
            }
        }
        inputs.iter().for_each(|input| machine.locks().lock(input.value));
        let result = self.make_room(machine, need).and_then(|_| machine.run(op, &consumed));
        inputs.iter().for_each(|input| machine.locks().unlock(input.value));
        result?;
        let outputs = machine.graph()[op].outputs.clone();
        for value in inputs.iter().map(|input| input.value).chain(outputs.into_iter().flatten()) {
            if is_finished(machine, value) {
                machine.evict(value)?;
            }
        }
        Ok(())
    }
}

/// The ops needed to make `targets` from resident values, in the order of their first runs.
fn missing_ops(graph: &Graph, targets: &[ValueId]) -> Vec<OpId> {
    let missing = |value: ValueId| {
        let producer = graph[value].producer().filter(|_| !graph[value].is_resident());
        producer.map(|op| (graph[op].position, op))
    };
    let mut frontier: BinaryHeap<_> = targets.iter().copied().filter_map(missing).collect();
    let mut ops = Vec::new();
    // Latest first, so all mentions of an op come out together.
    while let Some((_, op)) = frontier.pop() {
        if ops.last() != Some(&op) {
            ops.push(op);
            frontier.extend(graph[op].operands().filter_map(missing));
        }
    }
    ops.reverse();
    ops
}
