//! Expandable segments: one long address range per pool, with pages mapped as they are needed.

use super::Allocator;
use crate::chunks::{ChunkId, PoolId, State};

/// More than any device has. It keeps the ranges of an unlimited allocator apart.
const LARGEST_DEVICE: u64 = 1 << 44;

impl Allocator {
    /// A free chunk's size, with the unmapped space that it could grow into.
    pub(super) fn reach(&self, id: ChunkId) -> u64 {
        let next = self.chunks[id]
            .next
            .filter(|_| self.chunks[id].expandable)
            .map(|next| &self.chunks[next]);
        let unmapped = next.filter(|next| next.state == State::Unmapped);
        self.chunks[id].size + unmapped.map_or(0, |next| next.size)
    }

    /// The length of an address range that holds at least `size`: 9/8 of the device.
    pub(super) fn range_length(&self, pool: PoolId, size: u64) -> u64 {
        let device = self.capacity.min(LARGEST_DEVICE);
        (device + device / 8).max(size).next_multiple_of(self.page(pool))
    }

    fn page(&self, pool: PoolId) -> u64 {
        self.settings.page_size(self.chunks[pool].small)
    }

    /// Maps pages until a free chunk holds `size`. Pages mapped before a failure stay.
    pub(super) fn expand(&mut self, pool: PoolId, size: u64) -> Option<ChunkId> {
        let mut id = self.find_room(pool, size).unwrap_or_else(|| {
            let length = self.range_length(pool, size);
            let address = self.new_address(length);
            let range = self.chunks.add(pool, address, length, true);
            self.chunks.give(range, State::Unmapped)
        });
        if self.chunks[id].state == State::Unmapped {
            id = self.map(id, size)?;
        }
        while self.chunks[id].size < size {
            id = self.map(self.chunks[id].next?, size - self.chunks[id].size)?;
        }
        Some(id)
    }

    /// The start of the first run of free and unmapped space that is long enough.
    fn find_room(&self, pool: PoolId, size: u64) -> Option<ChunkId> {
        let available = |id: &ChunkId| self.chunks[*id].state != State::Used;
        let starts = self.chunks.unmapped(pool);
        let mut starts =
            starts.map(|gap| self.chunks[gap].previous.filter(available).unwrap_or(gap));
        starts.find(|&start| {
            let next = |&id: &ChunkId| self.chunks[id].next.filter(available);
            let mut room = 0;
            std::iter::successors(Some(start), next).any(|id| {
                room += self.chunks[id].size;
                room >= size
            })
        })
    }

    /// Maps the first `bytes` of an unmapped chunk, or all of it, and returns the free chunk.
    fn map(&mut self, id: ChunkId, bytes: u64) -> Option<ChunkId> {
        let gap = self.chunks[id];
        let bytes = bytes.next_multiple_of(self.page(gap.pool)).min(gap.size);
        if !self.driver_has(bytes) {
            return None;
        }
        self.chunks.take(id);
        self.chunks.trim(id, bytes, State::Unmapped);
        self.count_reserved(id);
        Some(self.chunks.give(id, State::Free))
    }

    /// Unmaps the whole pages inside a free chunk.
    pub(super) fn unmap(&mut self, mut id: ChunkId) {
        let chunk = self.chunks[id];
        let (page, offset) = (self.page(chunk.pool), chunk.address - chunk.base);
        let (start, end) = (offset.next_multiple_of(page), (offset + chunk.size) / page * page);
        if start >= end {
            return;
        }
        self.chunks.take(id);
        if start > offset
            && let Some(pages) = self.chunks.cut(id, start - offset)
        {
            self.chunks.give(std::mem::replace(&mut id, pages), State::Free);
        }
        self.chunks.trim(id, end - start, State::Free);
        self.count_released(id);
        let gap = self.chunks.give(id, State::Unmapped);
        if self.chunks[gap].is_whole_segment() {
            self.chunks.remove(gap);
        }
    }
}
