//! The file formats, the breakdowns and the allocator models, through the crate's interface.

mod cuda;
mod format;
mod gap;
mod mps;
mod pickle;
mod profiler;

use lowtide_timeline::{Action, Block, BlockId, Device, Lane, Trace};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

const MIB: u64 = 1 << 20;

/// A trace from a script in MiB: a positive number allocates, and `-n` frees the nth allocation.
fn trace(device: &str, script: &[i64]) -> Trace {
    let mut trace = Trace::new(Device::parse(device).unwrap());
    for &step in script {
        match u64::try_from(step) {
            Ok(size) => _ = trace.alloc(0, Block::of(size * MIB)),
            Err(_) => trace.push(0, Action::Free(BlockId((-step - 1) as u32))),
        }
    }
    trace
}

#[derive(Clone, Debug)]
enum Request {
    Alloc { bytes: u64, on_side_stream: bool },
    Free { block: Index, defers: bool },
    EmptyCache,
}

/// Requests of all sizes on two streams, with some deferred frees and emptied caches.
fn requests() -> impl Strategy<Value = Vec<Request>> {
    let bytes = select(&[4096, MIB, 12 * MIB, 90 * MIB]).prop_flat_map(|most| 1..most);
    let request = prop_oneof![
        55 => (bytes, prop::bool::weighted(0.2))
            .prop_map(|(bytes, on_side_stream)| Request::Alloc { bytes, on_side_stream }),
        44 => (any::<Index>(), prop::bool::weighted(0.1))
            .prop_map(|(block, defers)| Request::Free { block, defers }),
        1 => Just(Request::EmptyCache),
    ];
    vec(request, 0..300)
}

fn trace_of(requests: &[Request]) -> Trace {
    let mut trace = Trace::new(Device::parse("cuda").unwrap());
    let mut live: Vec<(BlockId, bool)> = Vec::new();
    for request in requests {
        match *request {
            Request::Alloc { bytes, on_side_stream } => {
                let lane = Lane { stream: on_side_stream.into(), pool: 0 };
                live.push((trace.alloc(0, Block { lane, ..Block::of(bytes) }), false));
            }
            Request::Free { .. } if live.is_empty() => {}
            Request::Free { block, defers } => {
                let (id, is_deferred) = live.swap_remove(block.index(live.len()));
                let defers = defers && !is_deferred;
                trace.push(0, if defers { Action::Defer(id) } else { Action::Free(id) });
                live.extend(defers.then_some((id, true)));
            }
            Request::EmptyCache => trace.push(0, Action::EmptyCache),
        }
    }
    trace
}
