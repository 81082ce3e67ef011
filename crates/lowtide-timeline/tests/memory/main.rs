//! The file formats, the breakdowns and the allocator models, through the crate's interface.

mod cuda;
mod format;
mod gap;
mod mps;
mod pickle;

use lowtide_timeline::{Action, Block, BlockId, Device, Lane, Trace};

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

/// Requests of all sizes on two streams, with some deferred frees and emptied caches.
fn random_trace(seed: u64) -> Trace {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut trace = Trace::new(Device::parse("cuda").unwrap());
    let mut live: Vec<(BlockId, bool)> = Vec::new();
    for _ in 0..150 {
        if rng.u32(..100) == 0 {
            trace.push(0, Action::EmptyCache);
        } else if rng.u32(..100) < 45 && !live.is_empty() {
            let (id, deferred) = live.swap_remove(rng.usize(..live.len()));
            let defer = !deferred && rng.u32(..10) == 0;
            trace.push(0, if defer { Action::Defer(id) } else { Action::Free(id) });
            live.extend(defer.then_some((id, true)));
        } else {
            let most = [4096, MIB, 12 * MIB, 90 * MIB][rng.usize(..4)];
            let lane = Lane { stream: u32::from(rng.u32(..5) == 0), pool: 0 };
            live.push((trace.alloc(0, Block { lane, ..Block::of(rng.u64(1..most)) }), false));
        }
    }
    trace
}
