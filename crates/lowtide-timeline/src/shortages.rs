//! The requests that failed, and whether the program got past them.

use crate::MIB;
use crate::trace::{Action, Block, BlockId, Trace};

/// A second try comes within so many allocations. Freeing memory for it may take a few.
const RETRY_WITHIN: usize = 64;
/// A second try still has its inputs, which are among so many of the newest blocks. After an
/// exception all of those go, and the next batch may well ask for the same size at the same line.
const NEWEST: usize = 3;

/// A request that the allocator refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// The index of its event.
    pub event: usize,
    /// What was asked for.
    pub block: BlockId,
    /// Whether the step went on, as when a budget frees more and asks again.
    pub is_survived: bool,
}

/// Every refused request, oldest first.
pub fn shortages(trace: &Trace) -> Vec<Shortage> {
    if !trace.events.iter().any(|event| matches!(event.action, Action::Refuse(_))) {
        return Vec::new();
    }
    let (mut allocations, mut ends) = (Vec::new(), vec![usize::MAX; trace.blocks.len()]);
    let mut refusals = Vec::new();
    for (index, event) in trace.events.iter().enumerate() {
        match event.action {
            Action::Alloc(id) => allocations.push((index, id)),
            Action::Defer(id) | Action::Free(id) => {
                ends[id.0 as usize] = ends[id.0 as usize].min(index);
            }
            Action::Refuse(block) => refusals.push((index, block, allocations.len())),
            _ => {}
        }
    }
    let judge = |(event, block, count): (usize, BlockId, usize)| {
        let (before, after) = allocations.split_at(count);
        let retry = after.iter().take(RETRY_WITHIN).find(|it| repeats(&trace[it.1], &trace[block]));
        let ends = before.iter().rev().take(RETRY_WITHIN).map(|it| ends[it.1.0 as usize]);
        let newest: Vec<_> = ends.filter(|&end| end > event).take(NEWEST).collect();
        let has_unwound = |at| newest.len() > 1 && newest.iter().all(|&end| end < at);
        let is_survived = trace.is_recovered || retry.is_some_and(|it| !has_unwound(it.0));
        Shortage { event, block, is_survived }
    };
    refusals.into_iter().map(judge).collect()
}

/// The last refused request that was not survived.
pub fn fatal_shortage(trace: &Trace) -> Option<Shortage> {
    shortages(trace).into_iter().rfind(|shortage| !shortage.is_survived)
}

/// A block may keep a remainder, and not every recording tells what was asked for.
fn repeats(granted: &Block, refused: &Block) -> bool {
    let slack = (refused.requested / 8).min(MIB);
    (granted.stack, granted.module) == (refused.stack, refused.module)
        && granted.size >= refused.requested
        && granted.requested <= refused.requested.saturating_add(slack)
}
