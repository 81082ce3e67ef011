//! Bounds on what a trace needs under PyTorch's MPS allocator.
//!
//! The rules come from PyTorch's source and have not been checked on a Mac. Reuse there depends on
//! timing, and Metal's limit also counts memory that no tensor owns, so nothing exact is possible.

use rustc_hash::FxHashMap;

use crate::MIB;
use crate::chunks::{Chunks, State};
use crate::trace::{Action, Lane, Trace};

/// Metal's alignment depends on the device. It is at most a page.
const PAGE: u64 = 16 << 10;

/// The range in which the need should lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    /// The peak of the requests: with less, the step cannot run.
    pub lower: u64,
    /// The peak of the heaps that hold a buffer, in the most wasteful of the allocator's regimes.
    pub upper: u64,
}

/// How the allocator behaves in one of its generations and states.
#[derive(Clone, Copy)]
struct Regime {
    /// Near the low watermark, middling buffers no longer share heaps of 1 GiB.
    pressure: bool,
    /// The newer generation rounds large buffers to 1/32 of a power of two.
    coarse: bool,
}

/// The bounds for `trace`. A request that was refused in the recording counts for its moment.
pub fn bounds(trace: &Trace) -> Bounds {
    let regimes = [(false, false), (false, true), (true, false), (true, true)];
    let all = regimes.map(|(pressure, coarse)| replay(trace, Regime { pressure, coarse }));
    all.into_iter().max_by_key(|bounds| bounds.upper).unwrap_or_default()
}

/// Best fit in heaps, each of which is returned as soon as it is empty.
fn replay(trace: &Trace, regime: Regime) -> Bounds {
    let mut chunks = Chunks::default();
    let mut live = FxHashMap::default();
    let (mut requested, mut heaps, mut n_heaps) = (0, 0, 0);
    let mut bounds = Bounds::default();
    for event in &trace.events {
        if let Action::Alloc(id) | Action::Refuse(id) = event.action
            && trace[id].requested > 0
        {
            let size = regime.buffer_size(trace[id].requested);
            let pool = chunks.pool(Lane::default(), size <= MIB);
            let chunk = chunks.best_fit(pool, size).unwrap_or_else(|| {
                let heap = regime.heap_size(size);
                (heaps, n_heaps) = (heaps + heap, n_heaps + 1);
                // Addresses only break ties, in favour of the oldest heap.
                chunks.add(pool, n_heaps << 32, heap, false)
            });
            chunks.take(chunk);
            if size <= MIB || chunks[chunk].size - size >= MIB {
                chunks.trim(chunk, size, State::Free);
            }
            live.insert(id, chunk);
            requested += trace[id].requested;
            bounds = Bounds { lower: bounds.lower.max(requested), upper: bounds.upper.max(heaps) };
        }
        if let Action::Free(id) | Action::Refuse(id) = event.action
            && let Some(chunk) = live.remove(&id)
        {
            requested -= trace[id].requested;
            let chunk = chunks.give(chunk, State::Free);
            if chunks[chunk].is_whole_segment() {
                heaps -= chunks[chunk].size;
                chunks.remove(chunk);
            }
        }
    }
    bounds
}

impl Regime {
    fn buffer_size(self, bytes: u64) -> u64 {
        let coarse = self.coarse && bytes > MIB;
        bytes.next_multiple_of(if coarse { (1 << bytes.ilog2()) / 32 } else { PAGE })
    }

    fn heap_size(self, size: u64) -> u64 {
        match size {
            ..=MIB => 8 * MIB,
            _ if size < 10 * MIB => 32 * MIB,
            _ if size < 512 * MIB && !self.pressure => 1024 * MIB,
            _ => size.next_multiple_of(2 * MIB),
        }
    }
}
