//! Requests and frees.

use rustc_hash::FxHashSet;

use super::{DRIVER_PAGE, SMALL_REQUEST, Settings, UNLIMITED};
use crate::chunks::{ChunkId, Chunks, PoolId, State};
use crate::timeline::{Lane, Peaks, Segment};

/// Above every address that a driver gives.
const FIRST_ADDRESS: u64 = 1 << 57;

/// A granted request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placed {
    /// Where the model put it.
    pub address: u64,
    /// The whole block.
    pub size: u64,
    pub(super) chunk: ChunkId,
}

/// A freed block that waits for another stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deferred {
    chunk: ChunkId,
    n_waits: u64,
}

/// A request that failed, and the state after everything possible was released.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Refusal {
    /// The bytes asked for.
    pub requested: u64,
    /// What was last asked of the driver on its behalf.
    pub wanted: u64,
    /// Bytes in use.
    pub active: u64,
    /// Bytes that could not be released.
    pub reserved: u64,
    /// The largest free block that the request might have used.
    pub largest_free: u64,
}

/// What the driver was asked to do.
#[derive(Clone, Copy, Debug)]
pub(super) enum DriverCall {
    Reserve(Segment),
    Release(Segment),
}

/// The allocator of one device.
///
/// Of equal free blocks the lowest address wins. New segments get rising addresses, so that is
/// the oldest segment, as in PyTorch 2.16.
#[derive(Clone, Debug)]
pub struct Allocator {
    pub(super) settings: Settings,
    pub(super) capacity: u64,
    pub(super) chunks: Chunks,
    pub(super) active: u64,
    pub(super) reserved: u64,
    /// `reserved`, with each segment rounded up as the driver rounds it.
    pub(super) charged: u64,
    pub(super) most_charged: u64,
    pub(super) peaks: Peaks,
    pub(super) retries: u64,
    /// Freed blocks that wait for another stream.
    pub(super) deferred: FxHashSet<ChunkId>,
    /// How often all streams were waited for.
    pub(super) n_waits: u64,
    /// Private pools whose owner is gone.
    pub(super) dead_pools: FxHashSet<u32>,
    /// The least capacity at which some failed call to the driver would have succeeded.
    pub(super) next_capacity: u64,
    /// Where a recording put the next request. It settles a tie, or places a new segment.
    pub(super) recorded_address: Option<u64>,
    pub(super) log: Option<Vec<DriverCall>>,
    last_wanted: u64,
    cursor: u64,
}

impl Allocator {
    /// An empty allocator that may take `capacity` bytes from the driver.
    pub fn new(settings: Settings, capacity: u64) -> Allocator {
        Allocator {
            settings,
            capacity: capacity.min(UNLIMITED),
            chunks: Chunks::default(),
            active: 0,
            reserved: 0,
            charged: 0,
            most_charged: 0,
            peaks: Peaks::default(),
            retries: 0,
            deferred: FxHashSet::default(),
            n_waits: 0,
            dead_pools: FxHashSet::default(),
            next_capacity: UNLIMITED,
            recorded_address: None,
            log: None,
            last_wanted: 0,
            cursor: FIRST_ADDRESS,
        }
    }

    /// As `memory_allocated`.
    pub fn active(&self) -> u64 {
        self.active
    }

    /// As `memory_reserved`.
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    /// Serves a request from the cache, or from the driver, releasing the cache if it must.
    pub fn alloc(&mut self, bytes: u64, lane: Lane) -> Result<Placed, Refusal> {
        let size = self.settings.round(bytes.min(UNLIMITED));
        let small = size <= SMALL_REQUEST;
        let pool = self.chunks.pool(lane, small);
        // A block's age is the number of searches of the default large pools.
        self.chunks.clock += u64::from(!small && lane.pool == 0);
        let Some(id) = self.best_fit(pool, size).or_else(|| self.grow_or_release(pool, size))
        else {
            let largest = self.chunks.free(pool).last();
            return Err(Refusal {
                requested: bytes,
                wanted: self.last_wanted,
                active: self.active,
                reserved: self.reserved,
                largest_free: largest.map_or(0, |id| self.chunks[id].size),
            });
        };
        self.chunks.take(id);
        let size = self.settings.block_size(size, self.chunks[id].size, self.settings.expandable);
        self.chunks.trim(id, size, State::Free);
        self.active += size;
        self.peaks.active = self.peaks.active.max(self.active);
        Ok(Placed { address: self.chunks[id].address, size, chunk: id })
    }

    /// Returns a block to the cache.
    pub fn free(&mut self, block: Placed) {
        self.active -= block.size;
        self.chunks.give(block.chunk, State::Free);
    }

    /// Frees a block that another stream still uses, so that it cannot be used again yet.
    pub fn defer(&mut self, block: Placed) -> Deferred {
        self.active -= block.size;
        self.deferred.insert(block.chunk);
        Deferred { chunk: block.chunk, n_waits: self.n_waits }
    }

    /// Tells that the other stream is done with a block.
    pub fn complete(&mut self, block: Deferred) {
        if block.n_waits == self.n_waits && self.deferred.remove(&block.chunk) {
            self.chunks.give(block.chunk, State::Free);
        }
    }

    fn best_fit(&self, pool: PoolId, size: u64) -> Option<ChunkId> {
        let mut best = self.chunks.best_fit(pool, size)?;
        // The growing end of an expandable segment is used last.
        while self.reach(best) > self.chunks[best].size
            && let Some(next) = self.chunks.next_best(best)
            && self.reach(next) < self.reach(best)
        {
            best = next;
        }
        let found = self.chunks[best].size;
        let recorded = self.recorded_address.and_then(|at| self.chunks.free_at(pool, found, at));
        self.settings.may_take(size, found).then_some(recorded.unwrap_or(best))
    }

    fn grow_or_release(&mut self, pool: PoolId, size: u64) -> Option<ChunkId> {
        self.collect_garbage();
        if let Some(id) = self.grow(pool, size) {
            return Some(id);
        }
        if self.release_oversize(pool, size)
            && let Some(id) = self.grow(pool, size)
        {
            return Some(id);
        }
        self.empty_cache();
        self.retries += 1;
        self.grow(pool, size)
    }

    fn grow(&mut self, pool: PoolId, size: u64) -> Option<ChunkId> {
        let segment = self.settings.segment_size(size);
        if !self.fraction_allows(segment) {
            return None;
        }
        if self.settings.expandable {
            return self.expand(pool, size);
        }
        if !self.driver_has(segment) {
            return None;
        }
        let address = self.new_address(segment);
        let id = self.chunks.add(pool, address, segment, false);
        self.count_reserved(id);
        Some(id)
    }

    pub(super) fn fraction_allows(&mut self, bytes: u64) -> bool {
        let total = self.reserved + bytes;
        if let Some(fraction) = self.settings.fraction
            && total > self.settings.usable(self.capacity)
        {
            self.fall_short(bytes, (total as f64 / fraction) as u64);
            return false;
        }
        true
    }

    pub(super) fn driver_has(&mut self, bytes: u64) -> bool {
        let total = self.charged + bytes.next_multiple_of(DRIVER_PAGE);
        if total > self.capacity {
            self.fall_short(bytes, total);
        }
        total <= self.capacity
    }

    fn fall_short(&mut self, wanted: u64, capacity: u64) {
        self.last_wanted = wanted;
        self.next_capacity = self.next_capacity.min(capacity);
    }

    pub(super) fn new_address(&mut self, size: u64) -> u64 {
        self.recorded_address.take().unwrap_or_else(|| {
            // Addresses only break ties, so starting over does no harm.
            let address = if self.cursor > UNLIMITED { FIRST_ADDRESS } else { self.cursor };
            self.cursor = address + size;
            address
        })
    }

    pub(super) fn count_reserved(&mut self, id: ChunkId) {
        let range = self.chunks.range(id);
        self.reserved += range.size;
        self.charged += charge(&range);
        self.most_charged = self.most_charged.max(self.charged);
        self.peaks.reserved = self.peaks.reserved.max(self.reserved);
        self.log.iter_mut().for_each(|log| log.push(DriverCall::Reserve(range)));
    }

    pub(super) fn count_released(&mut self, id: ChunkId) {
        let range = self.chunks.range(id);
        self.reserved -= range.size;
        self.charged -= charge(&range);
        self.log.iter_mut().for_each(|log| log.push(DriverCall::Release(range)));
    }
}

fn charge(range: &Segment) -> u64 {
    if range.expandable { range.size } else { range.size.next_multiple_of(DRIVER_PAGE) }
}
