//! The three ways in which cached memory goes back to the driver.

use super::Allocator;
use crate::chunks::{ChunkId, PoolId, State};

impl Allocator {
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
                self.unmap(id);
            } else if self.is_releasable(id) {
                self.release(id);
            }
        }
    }

    /// With `max_split_size_mb`, releases oversize blocks of one pool. True if that was enough.
    pub(super) fn release_oversize(&mut self, pool: PoolId, size: u64) -> bool {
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
    pub(super) fn collect_garbage(&mut self) {
        let Some(threshold) = self.settings.active_gc_threshold() else { return };
        let goal = (threshold * self.settings.usable(self.capacity) as f64) as u64;
        if self.reserved <= goal {
            return;
        }
        let free = self.chunks.free_in(|pool| !pool.small && pool.lane.pool == 0);
        let idle = free.into_iter().filter(|&id| self.is_releasable(id));
        let age = |id: ChunkId| (id, self.chunks.clock - self.chunks[id].freed_at);
        let mut idle: Vec<_> = idle.map(age).collect();
        while self.reserved > goal && !idle.is_empty() {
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
        self.count_released(id);
        self.chunks.remove(id);
        size
    }
}
