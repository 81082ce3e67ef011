//! When to cache, how much, and when to run out of memory.
//!
//! The pool works for as long as some budget holds a handle on it. Bytes in use plus bytes cached
//! stay under that budget's limit, so the cache gives way before any tensor has to.

use crate::arena::{Arena, Pages};
use crate::spares::{Block, Spares};

/// Smaller blocks come from `malloc`.
pub(crate) const SMALLEST_BLOCK: usize = 64 << 10;
/// Shedding this much at least spares a system call for each small allocation.
const SHED_GRAIN: usize = 256 << 10;

/// What the pool knows of one [`crate::PoolHandle`].
#[derive(Clone, Copy, Default)]
struct HandleState {
    ceiling: Option<u64>,
    simulate_oom: bool,
    is_open: bool,
    /// When it last opened, counted in openings; 0 for never.
    turn: u64,
    /// The most in use since it last opened, and during the turn before.
    peaks: [u64; 2],
}

impl HandleState {
    fn allowance(&self) -> u64 {
        let peak = self.peaks[0].max(self.peaks[1]);
        // Half as much again covers the gaps between blocks.
        self.ceiling.map_or(peak, |ceiling| ceiling.min(peak + peak / 2))
    }
}

/// What to do about a request.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Block(usize),
    AskTheSystem,
    OutOfMemory,
}

pub(crate) struct Pool<P> {
    arena: Option<Arena<P>>,
    spares: Spares,
    page: usize,
    handles: Vec<Option<HandleState>>,
    turns: u64,
}

impl<P: Pages> Pool<P> {
    pub const fn new() -> Self {
        Pool { arena: None, spares: Spares::new(), page: 1, handles: Vec::new(), turns: 0 }
    }

    pub fn provide(&mut self, arena: Arena<P>, page: usize) {
        (self.arena, self.page) = (Some(arena), page);
    }

    pub fn cached(&self) -> u64 {
        self.arena.as_ref().map_or(0, |arena| arena.cached() as u64)
    }

    pub fn is_active(&self) -> bool {
        self.allowance().is_some()
    }

    pub fn add_handle(&mut self) -> usize {
        let index = crate::vacancy(&mut self.handles);
        self.handles[index] = Some(HandleState::default());
        index
    }

    pub fn open(&mut self, index: usize, ceiling: Option<u64>, simulate_oom: bool, in_use: u64) {
        self.turns += 1;
        if let Some(handle) = &mut self.handles[index] {
            let peaks = [in_use, handle.peaks[0]];
            *handle = HandleState { ceiling, simulate_oom, is_open: true, turn: self.turns, peaks };
        }
        self.trim(in_use);
    }

    pub fn close(&mut self, index: usize) {
        if let Some(handle) = &mut self.handles[index] {
            handle.is_open = false;
        }
    }

    pub fn remove_handle(&mut self, index: usize, in_use: u64) {
        self.handles[index] = None;
        self.trim(in_use);
    }

    /// In a forked child: no limit, and no cache whose pages the parent would have to copy.
    pub fn reset_in_child(&mut self) {
        self.handles.iter_mut().flatten().for_each(|handle| *handle = HandleState::default());
        self.trim(0);
    }

    pub fn request(&mut self, bytes: usize, alignment: usize, in_use: u64) -> Answer {
        let after = in_use.saturating_add(bytes as u64);
        for handle in self.handles.iter().flatten().filter(|handle| handle.is_open) {
            if handle.simulate_oom && handle.ceiling.is_some_and(|most| after > most) {
                return Answer::OutOfMemory;
            }
        }
        for handle in self.handles.iter_mut().flatten() {
            handle.peaks[0] = handle.peaks[0].max(after);
        }
        let suits = bytes >= SMALLEST_BLOCK && alignment <= self.page && self.allowance().is_some();
        let len = bytes.checked_next_multiple_of(self.page).filter(|_| suits);
        let len = len.filter(|&len| isize::try_from(len).is_ok());
        let block = len.and_then(|len| self.arena.as_mut()?.take(len));
        let block = block.or_else(|| self.spares.take(bytes, alignment));
        // If the system has just refused the pool, the cache must not be why `malloc` fails too.
        self.trim(if suits && block.is_none() { u64::MAX } else { after });
        block.map_or(Answer::AskTheSystem, Answer::Block)
    }

    pub fn give_back(&mut self, address: usize, in_use: u64) {
        self.arena.iter_mut().for_each(|arena| arena.give_back(address));
        self.trim(in_use);
    }

    /// Takes a small block in place of `free`.
    pub fn keep_spare(&mut self, block: Block, in_use: u64) {
        self.spares.put(block);
        self.trim(in_use);
    }

    /// The tightest of the open blocks' allowances, or else that of the last to open.
    fn allowance(&self) -> Option<u64> {
        let handles = || self.handles.iter().flatten().filter(|handle| handle.turn > 0);
        let open = handles().filter(|handle| handle.is_open).map(HandleState::allowance).min();
        open.or_else(|| handles().max_by_key(|handle| handle.turn).map(HandleState::allowance))
    }

    fn trim(&mut self, in_use: u64) {
        let room = self.allowance().unwrap_or(0).saturating_sub(in_use);
        self.spares.trim(room);
        let room = room - self.spares.bytes() as u64;
        let excess = self.cached().saturating_sub(room) as usize;
        if let Some(arena) = self.arena.as_mut().filter(|_| excess > 0) {
            arena.shed(excess.max(SHED_GRAIN).next_multiple_of(self.page));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    const MIB: usize = 1 << 20;

    struct Willing;

    impl Pages for Willing {
        fn map(&mut self, _: Range<usize>) -> bool {
            true
        }

        fn unmap(&mut self, _: Range<usize>) -> bool {
            true
        }
    }

    /// A pool whose one handle has 8 MiB cached.
    fn warm_pool(ceiling: usize, simulate_oom: bool) -> (Pool<Willing>, usize) {
        let mut pool = Pool::new();
        pool.provide(Arena::new(Willing, 0..1 << 30), 4096);
        let handle = pool.add_handle();
        pool.open(handle, Some(ceiling as u64), simulate_oom, 0);
        assert_eq!(pool.request(8 * MIB, 64, 0), Answer::Block(0));
        pool.give_back(0, 0);
        assert_eq!(pool.cached(), 8 << 20);
        (pool, handle)
    }

    #[test]
    fn the_cache_gives_way_to_memory_from_elsewhere() {
        let (mut pool, _) = warm_pool(10 * MIB, false);
        assert_eq!(pool.request(1024, 64, (7 << 20) - 1024), Answer::AskTheSystem);
        assert_eq!(pool.cached(), 3 << 20);
    }

    #[test]
    fn only_an_open_block_runs_out_of_memory_and_only_beyond_its_ceiling() {
        let (mut pool, handle) = warm_pool(10 * MIB, true);
        assert_eq!(pool.request(10 * MIB + 1, 64, 0), Answer::OutOfMemory);
        assert_eq!(pool.request(10 * MIB, 64, 0), Answer::Block(0));
        pool.close(handle);
        assert_eq!(pool.request(MIB, 64, 10 << 20), Answer::Block(10 * MIB));
    }

    #[test]
    fn the_cache_outlives_a_block_but_not_its_budget() {
        let (mut pool, handle) = warm_pool(10 * MIB, false);
        pool.close(handle);
        assert_eq!(pool.cached(), 8 << 20);
        pool.remove_handle(handle, 0);
        assert_eq!((pool.cached(), pool.request(MIB, 64, 0)), (0, Answer::AskTheSystem));
    }

    #[test]
    fn a_forked_child_has_no_cache_and_no_limit() {
        let (mut pool, _) = warm_pool(10 * MIB, true);
        pool.reset_in_child();
        assert_eq!((pool.cached(), pool.request(99 * MIB, 64, 0)), (0, Answer::AskTheSystem));
    }
}
