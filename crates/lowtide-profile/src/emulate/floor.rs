//! The lowest budget for emulated steps: their data flow, as a problem for the planner.
//!
//! A value that backward frees was saved for it. The user is taken to have let go of it after its
//! last use in forward, so the planner may drop it from then until a node of backward reads it.

use lowtide_ops::{OpShapes, Replay, Speeds};
use lowtide_plan::{Event, Input, NewOp, PlanError, Planner, Problem, Residence};
use lowtide_units::{Bytes, Nanos};
use rustc_hash::FxHashMap;

use super::{Call, rounded};

/// As for a budget's own floor: the most extra forwards, the iterations looked at, and the margin.
const FORWARDS: u64 = 16;
const ITERATIONS: usize = 2;
const JITTER: u64 = 4 << 20;

/// The bytes in use around one op.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub before: u64,
    pub peak: u64,
}

/// A result that could be made again. Times are indices of events.
struct Value {
    bytes: u64,
    last_in_forward: usize,
    needed: Vec<usize>,
    /// The first event that it does not live to see.
    ended: Option<usize>,
    is_overwritten: bool,
}

struct Op {
    event: usize,
    /// Indices of values, and whether the op writes to each.
    inputs: Vec<(usize, bool)>,
    outputs: Vec<usize>,
    cost: Nanos,
    growth: u64,
}

/// All since the last backward ended. An event is an op, or in backward a node.
#[derive(Default)]
struct Iteration {
    events: Vec<Usage>,
    first_of_backward: Option<usize>,
    node: Option<u64>,
    values: Vec<Value>,
    by_key: FxHashMap<u64, usize>,
    ops: Vec<Op>,
}

#[derive(Default)]
pub(crate) struct Flow {
    iteration: Iteration,
    iterations: usize,
    /// The most demanding so far.
    problems: Vec<Problem>,
}

impl Flow {
    pub fn iterations(&self) -> usize {
        self.iterations
    }

    pub fn record(&mut self, call: &Call<'_>, is_forward: bool, usage: Usage) {
        let iteration = &mut self.iteration;
        if call.node.is_none() || iteration.node != call.node {
            iteration.events.push(usage);
        }
        iteration.node = call.node;
        self.raise_last_peak(usage.peak);
        match call.node {
            Some(_) => self.iteration.backward_op(call),
            None => self.iteration.forward_op(call, is_forward, usage),
        }
    }

    pub fn raise_last_peak(&mut self, bytes: u64) {
        self.iteration.events.last_mut().into_iter().for_each(|it| it.peak = it.peak.max(bytes));
    }

    pub fn release(&mut self, key: u64) {
        if let Some(index) = self.iteration.by_key.remove(&key) {
            self.iteration.values[index].ended = Some(self.iteration.events.len());
        }
    }

    /// A value that is never seen to end is never dropped.
    pub fn hold(&mut self, key: u64) {
        self.iteration.by_key.remove(&key);
    }

    pub fn end_iteration(&mut self) {
        self.iterations += 1;
        self.problems.push(std::mem::take(&mut self.iteration).problem());
        self.problems.sort_by_cached_key(|problem| std::cmp::Reverse(problem.lower_bound()));
        self.problems.truncate(ITERATIONS);
    }

    /// The iteration that needs the most, as the planner sees it.
    pub fn most_demanding(&self) -> Option<&Problem> {
        self.problems.first()
    }

    /// About the least total limit at which a budget could run the same steps.
    pub fn floor(&self) -> Result<u64, PlanError> {
        let mut peak = self.iteration.events.iter().map(|event| event.peak).max().unwrap_or(0);
        for problem in &self.problems {
            let floor = Planner::floor(&[problem], FORWARDS)?;
            peak = peak.max(floor.unwrap_or_else(|| problem.lower_bound()).0);
        }
        // The allocator leaves small remainders attached to blocks.
        Ok(peak + peak / 100 + JITTER)
    }
}

impl Iteration {
    fn forward_op(&mut self, call: &Call<'_>, is_forward: bool, usage: Usage) {
        let event = self.events.len() - 1;
        let mut inputs: Vec<(usize, bool)> = Vec::new();
        let mut made = Vec::new();
        for input in &call.inputs {
            let Some(&index) = self.by_key.get(&input.key) else { continue };
            let value = &mut self.values[index];
            value.last_in_forward = event;
            inputs.retain(|&(other, _)| other != index);
            inputs.push((index, input.is_written));
            if input.is_written {
                (value.ended, value.is_overwritten) = (Some(event + 1), true);
                self.by_key.remove(&input.key);
                made.push(input);
            }
        }
        made.extend(call.fresh_results());
        made.truncate(match call.rule.replay {
            _ if !is_forward || call.is_kept => 0,
            Replay::Never | Replay::OnHost => 0,
            Replay::FirstResult => 1,
            Replay::Uninitialized | Replay::Always => usize::MAX,
        });
        let Some(first) = made.first() else { return };
        let shapes: Vec<_> = call.inputs.iter().map(|input| &input.shape).collect();
        let result = &first.shape;
        let shapes = OpShapes { inputs: &shapes, result, is_transposed: false, uses_tf32: false };
        let cost = Speeds::default().op_nanos(call.rule, shapes);
        let outputs = (self.values.len()..self.values.len() + made.len()).collect();
        for result in made {
            self.by_key.insert(result.key, self.values.len());
            self.values.push(Value {
                bytes: rounded(result.bytes),
                last_in_forward: event,
                needed: Vec::new(),
                ended: None,
                is_overwritten: false,
            });
        }
        self.ops.push(Op { event, inputs, outputs, cost, growth: usage.peak - usage.before });
    }

    fn backward_op(&mut self, call: &Call<'_>) {
        let event = self.events.len() - 1;
        self.first_of_backward.get_or_insert(event);
        for index in call.inputs.iter().filter_map(|input| self.by_key.get(&input.key)) {
            let needed = &mut self.values[*index].needed;
            if needed.last() != Some(&event) {
                needed.push(event);
            }
        }
    }

    fn problem(self) -> Problem {
        let count = self.events.len();
        let backward = self.first_of_backward.unwrap_or(count);
        let mut problem =
            Problem { events: vec![Event::default(); count + 1], ..Problem::default() };
        let add = |value: &Value| problem.graph.add_value(Bytes(value.bytes), Residence::Absent);
        let ids: Vec<_> = self.values.iter().map(add).collect();
        for op in &self.ops {
            let input =
                |&(index, overwritten): &(usize, bool)| Input { value: ids[index], overwritten };
            problem.graph.add_op(NewOp {
                inputs: op.inputs.iter().map(input).collect(),
                outputs: op.outputs.iter().map(|&index| Some(ids[index])).collect(),
                cost: op.cost,
                growth: Bytes(op.growth),
            });
            problem.events[op.event].makes = op.outputs.iter().map(|&index| ids[index]).collect();
        }

        // How the bytes that only autograd holds change at each event, and those that it needs.
        let (mut changes, mut needed_bytes) = (vec![0i64; count + 1], vec![0; count + 1]);
        for (value, &id) in self.values.iter().zip(&ids) {
            let Some(ended) = value.ended else { continue };
            let events = &mut problem.events;
            if value.is_overwritten {
                events[ended].lost.push(id);
            } else if ended <= backward {
                events[ended].released.push(id);
            } else {
                events[value.last_in_forward + 1].released.push(id);
                changes[value.last_in_forward + 1] += value.bytes as i64;
                changes[ended] -= value.bytes as i64;
                for &event in value.needed.iter().filter(|&&event| event > value.last_in_forward) {
                    events[event].needs.push(id);
                    events[event + 1].released.push(id);
                    needed_bytes[event] += value.bytes;
                }
            }
        }
        problem.events.truncate(count);
        let mut saved = 0;
        for (index, (event, usage)) in problem.events.iter_mut().zip(self.events).enumerate() {
            saved += changes[index];
            event.may_replay = !event.needs.is_empty();
            event.idle = Bytes(usage.before.saturating_sub(saved as u64));
            event.busy = Bytes((usage.peak + needed_bytes[index]).saturating_sub(saved as u64));
        }
        problem
    }
}
