//! When to cache, how much, and when to refuse.
//!
//! The pool works for as long as some budget holds a lease on it. Bytes in use plus bytes cached
//! stay under that budget's limit, so the cache gives way before any tensor has to.

use crate::arena::{Arena, Pages};

/// `malloc` reuses smaller blocks well enough.
const SMALLEST_BLOCK: usize = 64 << 10;
/// Shedding this much at least spares a system call for each small allocation.
const SHED_GRAIN: usize = 256 << 10;

/// What an open block asks of the pool.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// The most that may be in use and cached. Without one, it is the peak of the bytes in use.
    pub ceiling: Option<u64>,
    /// An allocation that would pass the ceiling fails.
    pub refuses: bool,
}

#[derive(Clone, Copy, Default)]
struct Tenant {
    terms: Terms,
    is_open: bool,
    /// When it last opened, counted in openings; 0 for never.
    turn: u64,
    /// The most in use since it last opened, and during the turn before.
    peaks: [u64; 2],
    refused: Option<u64>,
}

impl Tenant {
    fn allowance(&self) -> u64 {
        let peak = self.peaks[0].max(self.peaks[1]);
        // Half as much again covers the gaps between blocks.
        self.terms.ceiling.map_or(peak, |ceiling| ceiling.min(peak + peak / 2))
    }
}

/// What to do about a request.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Block(usize),
    AskTheSystem,
    Refuse,
}

pub(crate) struct Pool<P> {
    arena: Option<Arena<P>>,
    page: usize,
    tenants: Vec<Option<Tenant>>,
    turns: u64,
}

impl<P: Pages> Pool<P> {
    pub const fn new() -> Self {
        Pool { arena: None, page: 1, tenants: Vec::new(), turns: 0 }
    }

    pub fn provide(&mut self, arena: Arena<P>, page: usize) {
        (self.arena, self.page) = (Some(arena), page);
    }

    pub fn cached(&self) -> u64 {
        self.arena.as_ref().map_or(0, |arena| arena.cached() as u64)
    }

    pub fn is_leased(&self) -> bool {
        self.allowance().is_some()
    }

    pub fn admit(&mut self) -> usize {
        let index = crate::vacancy(&mut self.tenants);
        self.tenants[index] = Some(Tenant::default());
        index
    }

    pub fn open(&mut self, index: usize, terms: Terms, in_use: u64) {
        self.turns += 1;
        if let Some(tenant) = &mut self.tenants[index] {
            let peaks = [in_use, tenant.peaks[0]];
            *tenant = Tenant { terms, is_open: true, turn: self.turns, peaks, refused: None };
        }
        self.trim(in_use);
    }

    /// Returns the size of the last request that was refused while it was open.
    pub fn close(&mut self, index: usize) -> Option<u64> {
        let tenant = self.tenants[index].as_mut()?;
        tenant.is_open = false;
        tenant.refused.take()
    }

    pub fn dismiss(&mut self, index: usize, in_use: u64) {
        self.tenants[index] = None;
        self.trim(in_use);
    }

    /// In a forked child: no limit, and no cache whose pages the parent would have to copy.
    pub fn stand_down(&mut self) {
        self.tenants.iter_mut().flatten().for_each(|tenant| *tenant = Tenant::default());
        self.trim(0);
    }

    pub fn request(&mut self, bytes: usize, alignment: usize, in_use: u64) -> Answer {
        let after = in_use.saturating_add(bytes as u64);
        for tenant in self.tenants.iter_mut().flatten().filter(|tenant| tenant.is_open) {
            if tenant.terms.refuses && tenant.terms.ceiling.is_some_and(|most| after > most) {
                tenant.refused = Some(bytes as u64);
                return Answer::Refuse;
            }
        }
        for tenant in self.tenants.iter_mut().flatten() {
            tenant.peaks[0] = tenant.peaks[0].max(after);
        }
        let suits = bytes >= SMALLEST_BLOCK && alignment <= self.page && self.allowance().is_some();
        let len = bytes.checked_next_multiple_of(self.page).filter(|_| suits);
        let len = len.filter(|&len| isize::try_from(len).is_ok());
        let block = len.and_then(|len| self.arena.as_mut()?.take(len));
        // If the system has just refused the pool, the cache must not be why `malloc` fails too.
        self.trim(if suits && block.is_none() { u64::MAX } else { after });
        block.map_or(Answer::AskTheSystem, Answer::Block)
    }

    pub fn give_back(&mut self, address: usize, in_use: u64) {
        self.arena.iter_mut().for_each(|arena| arena.give_back(address));
        self.trim(in_use);
    }

    /// The tightest of the open blocks' allowances, or else that of the last to open.
    fn allowance(&self) -> Option<u64> {
        let tenants = || self.tenants.iter().flatten().filter(|tenant| tenant.turn > 0);
        let open = tenants().filter(|tenant| tenant.is_open).map(Tenant::allowance).min();
        open.or_else(|| tenants().max_by_key(|tenant| tenant.turn).map(Tenant::allowance))
    }

    fn trim(&mut self, in_use: u64) {
        let room = self.allowance().unwrap_or(0).saturating_sub(in_use);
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

    /// A pool whose one tenant has 8 MiB cached.
    fn warm_pool(ceiling: usize, refuses: bool) -> (Pool<Willing>, usize) {
        let mut pool = Pool::new();
        pool.provide(Arena::new(Willing, 0..1 << 30), 4096);
        let tenant = pool.admit();
        pool.open(tenant, Terms { ceiling: Some(ceiling as u64), refuses }, 0);
        assert_eq!(pool.request(8 * MIB, 64, 0), Answer::Block(0));
        pool.give_back(0, 0);
        assert_eq!(pool.cached(), 8 << 20);
        (pool, tenant)
    }

    #[test]
    fn the_cache_gives_way_to_memory_from_elsewhere() {
        let (mut pool, _) = warm_pool(10 * MIB, false);
        assert_eq!(pool.request(1024, 64, (7 << 20) - 1024), Answer::AskTheSystem);
        assert_eq!(pool.cached(), 3 << 20);
    }

    #[test]
    fn only_an_open_block_refuses_and_only_beyond_its_ceiling() {
        let (mut pool, tenant) = warm_pool(10 * MIB, true);
        assert_eq!(pool.request(10 * MIB + 1, 64, 0), Answer::Refuse);
        assert_eq!(pool.request(10 * MIB, 64, 0), Answer::Block(0));
        assert_eq!(pool.close(tenant), Some((10 << 20) + 1));
        assert_eq!(pool.request(MIB, 64, 10 << 20), Answer::Block(10 * MIB));
    }

    #[test]
    fn the_cache_outlives_a_block_but_not_its_budget() {
        let (mut pool, tenant) = warm_pool(10 * MIB, false);
        pool.close(tenant);
        assert_eq!(pool.cached(), 8 << 20);
        pool.dismiss(tenant, 0);
        assert_eq!((pool.cached(), pool.request(MIB, 64, 0)), (0, Answer::AskTheSystem));
    }

    #[test]
    fn a_forked_child_has_no_cache_and_no_limit() {
        let (mut pool, _) = warm_pool(10 * MIB, true);
        pool.stand_down();
        assert_eq!((pool.cached(), pool.request(99 * MIB, 64, 0)), (0, Answer::AskTheSystem));
    }
}
