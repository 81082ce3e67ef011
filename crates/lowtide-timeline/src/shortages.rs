//! The requests that failed, and whether the program got past them.

use std::collections::VecDeque;

use crate::MIB;
use crate::trace::{Action, Block, BlockId, Trace};

/// A second try comes within so many allocations. Freeing memory for it may take a few.
const RETRY_WITHIN: usize = 64;

/// A request that the allocator refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// The index of its event.
    pub event: usize,
    /// What was asked for.
    pub block: BlockId,
    /// Whether the same code asked again and got it, as when a budget frees more and goes on.
    pub is_survived: bool,
}

/// Every refused request, oldest first.
pub fn shortages(trace: &Trace) -> Vec<Shortage> {
    let (mut found, mut following) = (Vec::new(), VecDeque::new());
    for (index, event) in trace.events.iter().enumerate().rev() {
        match event.action {
            Action::Alloc(id) => {
                following.truncate(RETRY_WITHIN - 1);
                following.push_front(id);
            }
            Action::Refuse(block) => {
                let is_survived = following.iter().any(|&id| repeats(&trace[id], &trace[block]));
                found.push(Shortage { event: index, block, is_survived });
            }
            _ => {}
        }
    }
    found.reverse();
    found
}

/// The last refused request that was never granted.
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
