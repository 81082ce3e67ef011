//! Expandable segments: one long address range per pool, with pages mapped as they are needed.

use super::driver::Driver;
use crate::chunks::{ChunkId, Chunks, PoolId, State};

/// A free chunk's size, with the unmapped space that it could grow into.
pub(super) fn reach(chunks: &Chunks, id: ChunkId) -> u64 {
    let next = chunks[id].next.filter(|_| chunks[id].expandable).map(|next| &chunks[next]);
    let unmapped = next.filter(|next| next.state == State::Unmapped);
    chunks[id].size + unmapped.map_or(0, |next| next.size)
}

/// Maps pages until a free chunk holds `size`. Pages mapped before a failure stay.
pub(super) fn expand(
    chunks: &mut Chunks,
    driver: &mut Driver,
    pool: PoolId,
    size: u64,
) -> Option<ChunkId> {
    let mut id = find_room(chunks, pool, size).unwrap_or_else(|| {
        let length = driver.range_length(chunks[pool].small, size);
        let address = driver.new_address(length);
        let range = chunks.add(pool, address, length, true);
        chunks.give(range, State::Unmapped)
    });
    if chunks[id].state == State::Unmapped {
        id = map(chunks, driver, id, size)?;
    }
    while chunks[id].size < size {
        id = map(chunks, driver, chunks[id].next?, size - chunks[id].size)?;
    }
    Some(id)
}

/// The start of the first run of free and unmapped space that is long enough.
fn find_room(chunks: &Chunks, pool: PoolId, size: u64) -> Option<ChunkId> {
    let available = |id: &ChunkId| chunks[*id].state != State::Used;
    let starts = chunks.unmapped(pool);
    let mut starts = starts.map(|gap| chunks[gap].previous.filter(available).unwrap_or(gap));
    starts.find(|&start| {
        let next = |&id: &ChunkId| chunks[id].next.filter(available);
        let mut room = 0;
        std::iter::successors(Some(start), next).any(|id| {
            room += chunks[id].size;
            room >= size
        })
    })
}

/// Maps the first `bytes` of an unmapped chunk, or all of it, and returns the free chunk.
fn map(chunks: &mut Chunks, driver: &mut Driver, id: ChunkId, bytes: u64) -> Option<ChunkId> {
    let gap = chunks[id];
    let bytes = bytes.next_multiple_of(driver.page_size(chunks[gap.pool].small)).min(gap.size);
    if !driver.has(bytes) {
        return None;
    }
    chunks.take(id);
    chunks.trim(id, bytes, State::Unmapped);
    driver.reserve(chunks.range(id));
    Some(chunks.give(id, State::Free))
}

/// Unmaps the whole pages inside a free chunk.
pub(super) fn unmap(chunks: &mut Chunks, driver: &mut Driver, mut id: ChunkId) {
    let chunk = chunks[id];
    let (page, offset) = (driver.page_size(chunks[chunk.pool].small), chunk.address - chunk.base);
    let (start, end) = (offset.next_multiple_of(page), (offset + chunk.size) / page * page);
    if start >= end {
        return;
    }
    chunks.take(id);
    if start > offset
        && let Some(pages) = chunks.cut(id, start - offset)
    {
        chunks.give(std::mem::replace(&mut id, pages), State::Free);
    }
    chunks.trim(id, end - start, State::Free);
    driver.release(chunks.range(id));
    let gap = chunks.give(id, State::Unmapped);
    if chunks[gap].is_whole_segment() {
        chunks.remove(gap);
    }
}
