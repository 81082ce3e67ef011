//! Problems in the form that the literature uses: ops in a fixed order, with one result each.

use crate::graph::{Input, NewOp, Residence, ValueId};
use crate::plan::Plan;
use crate::problem::{Problem, Step};

/// One op of a sequence. Its result lives from the op through the last use of that copy.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct SequenceOp {
    /// Its run time.
    pub cost: u64,
    /// The size of its result.
    pub bytes: u64,
    /// The earlier ops whose results it reads.
    pub inputs: Vec<usize>,
}

impl Problem {
    /// One step for each op, with replays allowed before any. `None` if an op reads a later one.
    pub fn from_sequence(ops: &[SequenceOp]) -> Option<Problem> {
        let (mut problem, mut values) = (Problem::default(), Vec::<ValueId>::new());
        for op in ops {
            let needs = op.inputs.iter().map(|&index| values.get(index).copied());
            let mut needs: Vec<_> = needs.collect::<Option<_>>()?;
            needs.sort_unstable();
            needs.dedup();
            let graph = &mut problem.graph;
            let result = graph.add_value(op.bytes, Residence::Absent);
            let inputs = needs.iter().map(|&value| Input { value, overwritten: false }).collect();
            let outputs = [Some(result)].into_iter().collect();
            graph.add_op(NewOp { inputs, outputs, cost: op.cost, growth: op.bytes });
            values.push(result);

            let busy = op.bytes + needs.iter().map(|&value| graph[value].bytes()).sum::<u64>();
            let held = problem.steps.last().map(|step| [&step.needs[..], &step.makes].concat());
            let (offers, makes) = (held.unwrap_or_default(), vec![result]);
            problem.steps.push(Step {
                offers,
                may_replay: true,
                needs,
                makes,
                busy,
                ..Step::default()
            });
        }
        Some(problem)
    }
}

impl Plan {
    /// For a problem made [from a sequence](Problem::from_sequence): the indices of all ops run.
    pub fn to_sequence(&self, problem: &Problem) -> Vec<usize> {
        let step = |step| self.replays(step).iter().map(|op| op.index()).chain([step]);
        (0..problem.steps.len()).flat_map(step).collect()
    }
}
