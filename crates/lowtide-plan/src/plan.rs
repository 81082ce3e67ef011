//! A plan: which ops run again before each step, and how long each copy of a value is kept.

use smallvec::SmallVec;

use crate::graph::{OpId, ValueId, ValueMap};
use crate::problem::Problem;

/// The steps at which one copy of a value is made and last used.
type Lifetime = (u32, u32);

/// See the module's description.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    replays: Vec<Vec<OpId>>,
    /// By value index.
    copies: Vec<SmallVec<[Lifetime; 2]>>,
    pub(crate) rounded: ValueMap<bool>,
}

impl Plan {
    /// The plan that runs `replays[step]` before each step and frees each copy at its last use.
    pub fn from_replays(problem: &Problem, replays: Vec<Vec<OpId>>) -> Plan {
        let graph = &problem.graph;
        let mut copies = vec![SmallVec::<[Lifetime; 2]>::new(); graph.values().len()];
        let mut held = ValueMap::<bool>::default();
        for (now, (step, ops)) in (0..).zip(problem.steps.iter().zip(&replays)) {
            let touch = |copies: &mut [SmallVec<[Lifetime; 2]>], value: ValueId| {
                if let Some(copy) = copies[value.index()].last_mut() {
                    copy.1 = now;
                }
            };
            step.offers.iter().chain(&step.losses).for_each(|&value| held[value] = false);
            for &op in ops {
                for input in graph[op].operands().filter(|&input| !held[input]) {
                    touch(&mut copies, input);
                }
                for output in graph[op].results().filter(|&output| !held[output]) {
                    copies[output.index()].push((now, now));
                }
            }
            step.needs.iter().for_each(|&value| touch(&mut copies, value));
            step.makes.iter().for_each(|&value| copies[value.index()].push((now, now)));
            step.needs.iter().chain(&step.makes).for_each(|&value| held[value] = true);
        }
        Plan { replays, copies, rounded: ValueMap::default() }
    }

    /// Whether `value` is stored rounded. The rest of the plan is for what that leaves.
    pub fn rounds(&self, value: ValueId) -> bool {
        self.rounded[value]
    }

    /// The ops that run again before `step`.
    pub fn replays(&self, step: usize) -> &[OpId] {
        self.replays.get(step).map_or(&[], Vec::as_slice)
    }

    /// Whether the copy of `value` that exists at `step` is used at a later step.
    pub fn keeps(&self, value: ValueId, step: usize) -> bool {
        let Some(copies) = self.copies.get(value.index()) else { return false };
        let made = copies.partition_point(|copy| copy.0 as usize <= step);
        made > 0 && step < copies[made - 1].1 as usize
    }
}
