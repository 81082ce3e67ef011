//! Judges a plan by acting it out. Deliberately naive, and shares no logic with the planner.

use std::collections::{BTreeMap, BTreeSet};

use crate::graph::{OpId, ValueId};
use crate::plan::Plan;
use crate::problem::Problem;

/// What a valid plan achieves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The most bytes in use at once.
    pub peak: u64,
    /// The summed cost of the ops that run again.
    pub cost: u64,
}

/// Why a plan cannot be carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Violation {
    #[error("step {step} allows no replay")]
    ReplayForbidden { step: usize },
    #[error("at step {step}, op {} is out of order or has not had its first run", .op.index())]
    OutOfOrder { step: usize, op: OpId },
    #[error("at step {step}, op {} reads value {}, which is absent", .op.index(), .value.index())]
    InputAbsent { step: usize, op: OpId, value: ValueId },
    #[error("step {step} needs value {}, which is absent", .value.index())]
    NeedAbsent { step: usize, value: ValueId },
}

/// Proves that every op and step finds what it reads, and measures the peak and the cost.
pub fn check(problem: &Problem, plan: &Plan) -> Result<Outcome, Violation> {
    let graph = &problem.graph;
    let mut outcome = Outcome { peak: 0, cost: 0 };
    let (mut made, mut held, mut kept) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    let mut kept_bytes = 0;
    for (now, step) in problem.steps.iter().enumerate() {
        for &value in &step.offers {
            if held.remove(&value) && plan.keeps(value, now - 1) && kept.insert(value) {
                kept_bytes += graph[value].bytes();
            }
        }
        for value in &step.losses {
            held.remove(value);
        }

        let ops = plan.replays(now);
        if !ops.is_empty() && !step.may_replay {
            return Err(Violation::ReplayForbidden { step: now });
        }
        let mut last_reader = BTreeMap::new();
        for (index, &op) in ops.iter().enumerate() {
            last_reader.extend(graph[op].operands().map(|value| (value, index)));
        }
        for (index, &op) in ops.iter().enumerate() {
            let in_order = index == 0 || graph[ops[index - 1]].position < graph[op].position;
            if !in_order || !graph[op].results().all(|value| made.contains(&value)) {
                return Err(Violation::OutOfOrder { step: now, op });
            }
            let finished = |value: ValueId| {
                last_reader.get(&value).is_none_or(|&last| last <= index)
                    && !step.needs.contains(&value)
                    && !plan.keeps(value, now)
            };
            let mut during = step.idle + kept_bytes + graph[op].growth;
            for input in &graph[op].inputs {
                let value = input.value;
                if !held.contains(&value) && !kept.contains(&value) {
                    return Err(Violation::InputAbsent { step: now, op, value });
                }
                if input.overwritten && !(kept.contains(&value) && finished(value)) {
                    during += graph[value].bytes();
                }
            }
            outcome.peak = outcome.peak.max(during);
            outcome.cost += graph[op].cost;
            for value in graph[op].results() {
                if !held.contains(&value) && kept.insert(value) {
                    kept_bytes += graph[value].bytes();
                }
            }
            for value in graph[op].operands().chain(graph[op].results()) {
                if finished(value) && kept.remove(&value) {
                    kept_bytes -= graph[value].bytes();
                }
            }
        }

        for &value in &step.needs {
            if kept.remove(&value) {
                kept_bytes -= graph[value].bytes();
            } else if !held.contains(&value) {
                return Err(Violation::NeedAbsent { step: now, value });
            }
        }
        held.extend(step.needs.iter().chain(&step.makes).copied());
        made.extend(step.makes.iter().copied());
        outcome.peak = outcome.peak.max(step.busy + kept_bytes);
    }
    Ok(outcome)
}
