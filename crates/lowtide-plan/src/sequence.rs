//! Problems in the form that the literature uses: ops in a fixed order, with one result each.

use lowtide_units::{Bytes, Nanos};

use crate::graph::{Input, NewOp, Residence, ValueId};
use crate::plan::{Action, Plan};
use crate::problem::{Event, Problem};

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

/// One event for each op, with replays allowed before any. `None` if an op reads a later one.
pub fn problem(ops: &[SequenceOp]) -> Option<Problem> {
    let (mut problem, mut values) = (Problem::default(), Vec::<ValueId>::new());
    for op in ops {
        let needs = op.inputs.iter().map(|&index| values.get(index).copied());
        let mut needs: Vec<_> = needs.collect::<Option<_>>()?;
        needs.sort_unstable();
        needs.dedup();
        let (graph, bytes, duration) = (&mut problem.graph, Bytes(op.bytes), Nanos(op.cost));
        let result = graph.add_value(bytes, Residence::Absent);
        let inputs = needs.iter().map(|&value| Input { value, overwritten: false }).collect();
        let outputs = [Some(result)].into_iter().collect();
        graph.add_op(NewOp { inputs, outputs, cost: duration, growth: bytes });
        values.push(result);

        let busy = bytes + needs.iter().map(|&value| graph[value].bytes()).sum();
        let held = problem.events.last().map(|event| [&event.needs[..], &event.makes].concat());
        let (released, makes) = (held.unwrap_or_default(), vec![result]);
        let event = Event { released, needs, makes, busy, duration, ..Event::default() };
        problem.events.push(Event { may_replay: true, ..event });
    }
    Some(problem)
}

/// The indices of all the ops that run under a plan for such a problem.
pub fn schedule(plan: &Plan) -> Vec<usize> {
    let index =
        |action: &Action| if let Action::Run(op) = action { Some(op.index()) } else { None };
    let stages = plan.stages().iter().enumerate();
    stages.flat_map(|(now, stage)| stage.before.iter().filter_map(index).chain([now])).collect()
}
