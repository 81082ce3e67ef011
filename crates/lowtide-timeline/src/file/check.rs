//! What every trace from a file must satisfy, so that nothing downstream need distrust it.

use rustc_hash::FxHashSet;

use super::{MAX_ADDRESS, MAX_SIZE, MAX_TOTAL, Malformed};
use crate::trace::{Action, Trace};

/// Each lane costs a replay some kilobytes.
const MAX_LANES: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Unborn,
    Active,
    Deferred,
    Gone,
}

pub(super) fn check(trace: &Trace) -> Result<(), Malformed> {
    fault(trace)
        .map_or(Ok(()), |fault| Err(Malformed::Damaged(format!("on {}, {fault}", trace.device))))
}

fn fault(trace: &Trace) -> Option<String> {
    let blocks = trace.blocks.iter().map(|block| (block.address, block.size.max(block.requested)));
    let segments = trace.segments.iter().map(|segment| (Some(segment.address), segment.size));
    if blocks.chain(segments).any(|(address, size)| address > Some(MAX_ADDRESS) || size > MAX_SIZE)
    {
        return Some("a size or an address is impossibly large".into());
    }
    let lanes = trace.blocks.iter().map(|block| block.lane);
    let lanes: FxHashSet<_> =
        lanes.chain(trace.segments.iter().map(|segment| segment.lane)).collect();
    if lanes.len() > MAX_LANES {
        return Some(format!("there are more than {MAX_LANES} streams and pools"));
    }
    if trace.opening > trace.events.len() {
        return Some("the opening is longer than the trace".into());
    }
    let mut states = vec![Life::Unborn; trace.blocks.len()];
    let (mut held, mut reserved) = (0, 0u64);
    for (index, event) in trace.events.iter().enumerate() {
        let impossible = || Some(format!("event {index} cannot follow those before it"));
        match event.action {
            Action::Alloc(id) | Action::Refuse(id) | Action::Defer(id) | Action::Free(id) => {
                let Some(state) = states.get_mut(id.0 as usize) else { return impossible() };
                let bytes = trace[id].size.max(trace[id].requested);
                (*state, held) = match (event.action, *state) {
                    (Action::Alloc(_), Life::Unborn) => (Life::Active, held + bytes),
                    (Action::Refuse(_), Life::Unborn) => (Life::Gone, held),
                    (Action::Defer(_), Life::Active) => (Life::Deferred, held),
                    (Action::Free(_), Life::Active | Life::Deferred) => (Life::Gone, held - bytes),
                    _ => return impossible(),
                };
            }
            Action::Reserve(id) | Action::Release(id) if id.0 as usize >= trace.segments.len() => {
                return impossible();
            }
            Action::Reserve(id) => reserved += trace[id].size,
            Action::Release(id) => reserved = reserved.saturating_sub(trace[id].size),
            Action::Reserved(bytes) => reserved = bytes,
            Action::EmptyCache | Action::Phase(_) => {}
        }
        if held.max(reserved) > MAX_TOTAL {
            return Some(format!("the total after event {index} is impossibly large"));
        }
    }
    None
}
