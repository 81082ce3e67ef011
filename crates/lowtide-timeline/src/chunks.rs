//! Segments cut into chunks, with the free ones ordered for best fit. Both models build on it.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Index;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::by_size::BySize;
use crate::trace::{Lane, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ChunkId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Free,
    Used,
    /// Addresses of an expandable segment with no memory behind them.
    Unmapped,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunk {
    pub address: u64,
    pub size: u64,
    /// The address of its segment.
    pub base: u64,
    /// The clock's reading when it became free.
    pub freed_at: u64,
    pub previous: Option<ChunkId>,
    pub next: Option<ChunkId>,
    pub pool: PoolId,
    pub state: State,
    pub expandable: bool,
}

impl Chunk {
    pub fn is_whole_segment(&self) -> bool {
        self.previous.is_none() && self.next.is_none()
    }
}

/// The small or the large chunks of one lane.
#[derive(Clone, Debug)]
pub(crate) struct Pool {
    pub lane: Lane,
    pub small: bool,
    /// By size, then address.
    free: BySize<(u64, ChunkId)>,
    /// The latest segment first, since drivers mostly hand out falling addresses.
    unmapped: BTreeSet<(Reverse<u64>, u64, ChunkId)>,
}

/// A chunk is listed in its pool unless it is used. Free neighbours are always merged.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chunks {
    chunks: Slab<Chunk>,
    pools: Vec<Pool>,
    pool_ids: FxHashMap<(Lane, bool), PoolId>,
    /// Stamps chunks as they become free. The owner advances it.
    pub clock: u64,
}

impl Index<ChunkId> for Chunks {
    type Output = Chunk;

    fn index(&self, id: ChunkId) -> &Chunk {
        &self.chunks[id.0 as usize]
    }
}

impl Index<PoolId> for Chunks {
    type Output = Pool;

    fn index(&self, id: PoolId) -> &Pool {
        &self.pools[id.0 as usize]
    }
}

impl Chunks {
    pub fn pool(&mut self, lane: Lane, small: bool) -> PoolId {
        *self.pool_ids.entry((lane, small)).or_insert_with(|| {
            self.pools.push(Pool { lane, small, free: BySize::new(), unmapped: BTreeSet::new() });
            PoolId(self.pools.len() as u32 - 1)
        })
    }

    /// The smallest free chunk of at least `size`; of several, the lowest.
    pub fn best_fit(&self, pool: PoolId, size: u64) -> Option<ChunkId> {
        self[pool].free.first_from(size, (0, ChunkId(0))).map(|(_, id)| id)
    }

    /// The free chunk of just this size and address.
    pub fn free_at(&self, pool: PoolId, size: u64, address: u64) -> Option<ChunkId> {
        let (_, id) = self[pool].free.first_from(size, (address, ChunkId(0)))?;
        (self[id].size == size && self[id].address == address).then_some(id)
    }

    /// The free chunk that follows another in that order.
    pub fn next_best(&self, id: ChunkId) -> Option<ChunkId> {
        let Chunk { pool, size, address, .. } = self[id];
        self[pool].free.first_from(size, (address, ChunkId(id.0 + 1))).map(|(_, id)| id)
    }

    /// A pool's free chunks, smallest first.
    pub fn free(&self, pool: PoolId) -> impl Iterator<Item = ChunkId> {
        self[pool].free.iter().map(|(_, id)| id)
    }

    /// The free chunks of every pool that `wanted` accepts.
    pub fn free_in(&self, wanted: impl Fn(&Pool) -> bool) -> Vec<ChunkId> {
        let pools = self.pools.iter().filter(|pool| wanted(pool));
        pools.flat_map(|pool| pool.free.iter().map(|(_, id)| id)).collect()
    }

    pub fn unmapped(&self, pool: PoolId) -> impl Iterator<Item = ChunkId> {
        self[pool].unmapped.iter().map(|&(_, _, id)| id)
    }

    /// The range that a chunk covers.
    pub fn range(&self, id: ChunkId) -> Segment {
        let Chunk { address, size, pool, expandable, .. } = self[id];
        Segment { address, size, lane: self[pool].lane, small: self[pool].small, expandable }
    }

    /// Adds a segment as one used chunk.
    pub fn add(&mut self, pool: PoolId, address: u64, size: u64, expandable: bool) -> ChunkId {
        let (previous, next, state) = (None, None, State::Used);
        let (base, freed_at) = (address, 0);
        self.insert(Chunk {
            address,
            size,
            base,
            freed_at,
            previous,
            next,
            pool,
            state,
            expandable,
        })
    }

    /// Forgets a chunk that is a whole segment.
    pub fn remove(&mut self, id: ChunkId) {
        self.take(id);
        self.chunks.remove(id.0 as usize);
    }

    /// Makes a chunk used.
    pub fn take(&mut self, id: ChunkId) {
        let chunk = &mut self.chunks[id.0 as usize];
        let pool = &mut self.pools[chunk.pool.0 as usize];
        match std::mem::replace(&mut chunk.state, State::Used) {
            State::Free => pool.free.remove(chunk.size, (chunk.address, id)),
            State::Unmapped => _ = pool.unmapped.remove(&(Reverse(chunk.base), chunk.address, id)),
            State::Used => {}
        }
    }

    /// Shortens a used chunk to `size`, and returns the rest, if any, as another used chunk.
    pub fn cut(&mut self, id: ChunkId, size: u64) -> Option<ChunkId> {
        let whole = self[id];
        let left = whole.size.checked_sub(size).filter(|&left| left > 0)?;
        let rest = Chunk { address: whole.address + size, size: left, previous: Some(id), ..whole };
        let rest = self.insert(rest);
        if let Some(after) = whole.next {
            self.at(after).previous = Some(rest);
        }
        (self.at(id).size, self.at(id).next) = (size, Some(rest));
        Some(rest)
    }

    /// Shortens a used chunk to `size`, and gives the rest the state `rest`.
    pub fn trim(&mut self, id: ChunkId, size: u64, rest: State) {
        if let Some(tail) = self.cut(id, size) {
            self.give(tail, rest);
        }
    }

    /// Makes a used chunk free or unmapped, merges it with its like, and returns the result.
    pub fn give(&mut self, mut id: ChunkId, state: State) -> ChunkId {
        if let Some(next) = self[id].next.filter(|&next| self[next].state == state) {
            self.take(next);
            self.join(id, next);
        }
        if let Some(previous) = self[id].previous.filter(|&other| self[other].state == state) {
            self.take(previous);
            self.join(previous, id);
            id = previous;
        }
        let chunk = &mut self.chunks[id.0 as usize];
        (chunk.state, chunk.freed_at) = (state, self.clock);
        let pool = &mut self.pools[chunk.pool.0 as usize];
        match state {
            State::Free => pool.free.insert(chunk.size, (chunk.address, id)),
            State::Unmapped => _ = pool.unmapped.insert((Reverse(chunk.base), chunk.address, id)),
            State::Used => {}
        }
        id
    }

    fn join(&mut self, front: ChunkId, back: ChunkId) {
        let back = self.chunks.remove(back.0 as usize);
        self.at(front).size += back.size;
        self.at(front).next = back.next;
        if let Some(after) = back.next {
            self.at(after).previous = Some(front);
        }
    }

    fn insert(&mut self, chunk: Chunk) -> ChunkId {
        ChunkId(self.chunks.insert(chunk) as u32)
    }

    fn at(&mut self, id: ChunkId) -> &mut Chunk {
        &mut self.chunks[id.0 as usize]
    }
}
