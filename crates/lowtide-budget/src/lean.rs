//! Spares the host the records that a plan will never use.
//!
//! In a *lean* iteration, an op that its plan never runs again is not recorded. Its results are
//! roots on the tape, but are measured as if they could be freed, so the trace is the usual one. If
//! the iteration turns out to need their room, they leave for the host.

use std::sync::Arc;

use lowtide_plan::{Action, Form, Plan, ValueId, ValueMap};

use crate::host;
use crate::passthrough::Patience;
use crate::trace::{Trace, Traits};

/// For each fixed event, whether `plan` does without the record of its op.
///
/// A record keeps its inputs alive, and a root cannot be freed. So an op is also recorded if the plan
/// frees one of its results while a recorded op still reads that.
pub(crate) fn needless_records(trace: &Trace, plan: &Plan) -> Arc<[bool]> {
    let (graph, events) = (&trace.problem.graph, &trace.problem.events);
    let (mut last_held, mut is_touched) = (ValueMap::<usize>::default(), ValueMap::default());
    for (index, event) in events.iter().enumerate() {
        event.makes.iter().chain(&event.needs).for_each(|&value| last_held[value] = index);
    }
    for &action in plan.stages().iter().flat_map(|it| it.before.iter().chain(&it.after)) {
        match action {
            Action::Run(op) => graph[op].results().for_each(|value| is_touched[value] = true),
            Action::Store(value, _) => is_touched[value] = true,
            Action::Load(..) | Action::Free(..) => {}
        }
    }
    // The last event at which a recorded op reads each value.
    let (mut last_read, mut is_needless) = (ValueMap::<usize>::default(), ValueMap::default());
    for op in graph.ops().rev().map(|op| &graph[op]) {
        let may_be_root = |value: ValueId| {
            let end = last_read[value];
            !is_touched[value] && (end <= last_held[value] || plan.keeps(value, Form::Tensor, end))
        };
        let writes = op.inputs.iter().any(|input| input.overwritten);
        if !writes && op.results().all(may_be_root) {
            op.results().for_each(|value| is_needless[value] = true);
            continue;
        }
        let end = op.results().map(|it| last_held[it].max(last_read[it])).max().unwrap_or(0);
        for input in &op.inputs {
            last_read[input.value] = last_read[input.value].max(end);
            is_touched[input.value] |= input.overwritten;
        }
    }
    let makes = trace.fixed.iter().map(|fixed| &events[fixed.event].makes);
    makes.map(|all| !all.is_empty() && all.iter().all(|&value| is_needless[value])).collect()
}

/// What a budget knows of how well its plans serve.
#[derive(Default)]
pub(crate) struct Reliance {
    /// So many iterations in a row have followed a plan to its end, and needed no correction.
    served: u64,
    patience: Patience,
}

impl Reliance {
    pub fn note_iteration(&mut self, was_served: bool) {
        self.served = if was_served { self.served + 1 } else { 0 };
    }

    /// A lean iteration has needed the room of what it had not recorded.
    pub fn note_setback(&mut self) {
        if std::mem::take(&mut self.served) > 0 {
            self.patience.note_setback();
        }
    }

    /// Whether an iteration that has `begun` like `trace` may be lean. Where the device takes far
    /// longer than the host, that would gain nothing.
    pub fn allows_lean(&self, trace: &Trace, begun: &Traits) -> bool {
        // A search for kernels is given all the room that there is.
        let is_known = begun.session == trace.traits.session
            && (!trace.traits.may_search || begun.opening == trace.traits.opening);
        let is_simple = matches!(trace.backwards[..], [(it, _)] if !it.retains_graph && !it.creates_graph)
            && !trace.traits.has_checkpoints;
        let on_host = host::recorded_nanos(trace.forward_ops, trace.fixed_count);
        is_known
            && is_simple
            && self.patience.is_met_by(self.served)
            && on_host > trace.forward_cost
    }
}
