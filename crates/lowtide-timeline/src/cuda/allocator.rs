//! Requests, frees, and the three ways in which cached memory goes back to the driver.

use rustc_hash::FxHashSet;

use super::adopt::Layout;
use super::driver::Driver;
use super::expandable::{expand, reach, unmap};
use super::{SMALL_REQUEST, Settings, UNLIMITED};
use crate::chunks::{ChunkId, Chunks, PoolId, State};
use crate::trace::{BlockId, Lane, Peaks, Trace};

/// A granted request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placed {
    /// Where the model put it.
    pub address: u64,
    /// The whole block.
    pub size: u64,
    chunk: ChunkId,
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

/// The allocator of one device.
///
/// Of equal free blocks the lowest address wins. New segments get rising addresses, so that is
/// the oldest segment, as in PyTorch 2.16.
#[derive(Clone, Debug)]
pub struct Allocator {
    settings: Settings,
    chunks: Chunks,
    driver: Driver,
    active: u64,
    peak_active: u64,
    retries: u64,
    /// Freed blocks that wait for another stream.
    deferred: FxHashSet<ChunkId>,
    /// How often all streams were waited for.
    n_waits: u64,
    /// Private pools whose owner is gone.
    dead_pools: FxHashSet<u32>,
}

impl Allocator {
    /// An empty allocator that may take `capacity` bytes from the driver.
    pub fn new(settings: Settings, capacity: u64) -> Allocator {
        Allocator {
            driver: Driver::new(settings.clone(), capacity),
            settings,
            chunks: Chunks::default(),
            active: 0,
            peak_active: 0,
            retries: 0,
            deferred: FxHashSet::default(),
            n_waits: 0,
            dead_pools: FxHashSet::default(),
        }
    }

    /// Takes on the opening layout of `trace`, and returns the blocks that found their place.
    pub(super) fn adopt(&mut self, trace: &Trace, layout: &Layout) -> Vec<(BlockId, Placed)> {
        let built = layout.build(trace, &mut self.chunks, &mut self.driver);
        built.into_iter().map(|(block, chunk)| (block, self.activate(chunk))).collect()
    }

    pub(super) fn driver(&mut self) -> &mut Driver {
        &mut self.driver
    }

    pub(super) fn peaks(&self) -> Peaks {
        Peaks { active: self.peak_active, reserved: self.driver.totals().peak_reserved }
    }

    pub(super) fn reset_peaks(&mut self) {
        self.peak_active = self.active;
        self.driver.reset_peak();
    }

    /// As `num_alloc_retries`.
    pub(super) fn retries(&self) -> u64 {
        self.retries
    }

    /// As `memory_allocated`.
    pub fn active(&self) -> u64 {
        self.active
    }

    /// As `memory_reserved`.
    pub fn reserved(&self) -> u64 {
        self.driver.totals().reserved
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
                wanted: self.driver.totals().last_wanted,
                active: self.active,
                reserved: self.reserved(),
                largest_free: largest.map_or(0, |id| self.chunks[id].size),
            });
        };
        self.chunks.take(id);
        let size = self.settings.block_size(size, self.chunks[id].size, self.settings.expandable);
        self.chunks.trim(id, size, State::Free);
        let placed = self.activate(id);
        self.peak_active = self.peak_active.max(self.active);
        Ok(placed)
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

    fn activate(&mut self, chunk: ChunkId) -> Placed {
        self.active += self.chunks[chunk].size;
        Placed { address: self.chunks[chunk].address, size: self.chunks[chunk].size, chunk }
    }

    fn best_fit(&self, pool: PoolId, size: u64) -> Option<ChunkId> {
        let mut best = self.chunks.best_fit(pool, size)?;
        // The growing end of an expandable segment is used last.
        while reach(&self.chunks, best) > self.chunks[best].size
            && let Some(next) = self.chunks.next_best(best)
            && reach(&self.chunks, next) < reach(&self.chunks, best)
        {
            best = next;
        }
        let found = self.chunks[best].size;
        let recorded =
            self.driver.recorded_address().and_then(|at| self.chunks.free_at(pool, found, at));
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
        if !self.driver.fraction_allows(segment) {
            return None;
        }
        if self.settings.expandable {
            return expand(&mut self.chunks, &mut self.driver, pool, size);
        }
        if !self.driver.has(segment) {
            return None;
        }
        let address = self.driver.new_address(segment);
        let id = self.chunks.add(pool, address, segment, false);
        self.driver.reserve(self.chunks.range(id));
        Some(id)
    }

    /// Waits for the other streams, then releases all that is free outside live private pools.
    pub fn empty_cache(&mut self) {
        for id in std::mem::take(&mut self.deferred) {
            self.chunks.give(id, State::Free);
        }
        self.n_waits += 1;
        let dead = &self.dead_pools;
        let free =
            self.chunks.free_in(|pool| pool.lane.pool == 0 || dead.contains(&pool.lane.pool));
        self.release_all(free);
    }

    /// Tells that a private pool's owner is gone, and releases what is free in it.
    pub(super) fn retire_pool(&mut self, number: u32) {
        self.dead_pools.insert(number);
        self.release_all(self.chunks.free_in(|pool| pool.lane.pool == number));
    }

    fn release_all(&mut self, free: Vec<ChunkId>) {
        for id in free {
            if self.chunks[id].expandable {
                unmap(&mut self.chunks, &mut self.driver, id);
            } else if self.is_releasable(id) {
                self.release(id);
            }
        }
    }

    /// With `max_split_size_mb`, releases oversize blocks of one pool. True if that was enough.
    fn release_oversize(&mut self, pool: PoolId, size: u64) -> bool {
        let Some(limit) = self.settings.max_split else { return false };
        let needed = size.max(limit);
        let next = |&id: &ChunkId| self.chunks.next_best(id);
        let oversize = std::iter::successors(self.chunks.best_fit(pool, limit), next)
            .filter(|&id| self.is_releasable(id));
        let mut oversize: Vec<_> = oversize.collect();
        if let Some(&enough) = oversize.iter().find(|&&id| self.chunks[id].size >= needed) {
            oversize = vec![enough];
        }
        let mut released = 0;
        while released < needed
            && let Some(largest) = oversize.pop()
        {
            released += self.release(largest);
        }
        released >= needed
    }

    /// With a threshold and a memory fraction, releases the large segments idle for longest.
    fn collect_garbage(&mut self) {
        let Some(threshold) = self.settings.active_gc_threshold() else { return };
        let goal = (threshold * self.driver.usable() as f64) as u64;
        if self.reserved() <= goal {
            return;
        }
        let free = self.chunks.free_in(|pool| !pool.small && pool.lane.pool == 0);
        let idle = free.into_iter().filter(|&id| self.is_releasable(id));
        let age = |id: ChunkId| (id, self.chunks.clock - self.chunks[id].freed_at);
        let mut idle: Vec<_> = idle.map(age).collect();
        while self.reserved() > goal && !idle.is_empty() {
            let (total, count) = (idle.iter().map(|&(_, age)| age).sum(), idle.len() as u64);
            for (id, _) in idle.extract_if(.., |&mut (_, age)| age * count >= total) {
                self.release(id);
            }
        }
    }

    fn is_releasable(&self, id: ChunkId) -> bool {
        self.chunks[id].is_whole_segment() && !self.chunks[id].expandable
    }

    fn release(&mut self, id: ChunkId) -> u64 {
        let size = self.chunks[id].size;
        self.driver.release(self.chunks.range(id));
        self.chunks.remove(id);
        size
    }
}
