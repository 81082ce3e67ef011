//! Keeps small blocks out of the segments that very large ones have left.
//!
//! The CUDA allocator cuts up a cached segment for any request, and can give it back only once all
//! of it is free. One gradient in the segment of the logits may thus cost gigabytes in every later
//! step. So before a smaller request could be served from such a segment, the cache is emptied.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::gauge::GAUGES;
use crate::vacancy;

/// Requests up to this size have segments of their own.
const SMALL_REQUEST: u64 = 1 << 20;
/// A size that comes more often than this is soon asked for again, so its segments are not wasted.
const MOST_OF_A_SIZE: u32 = 4;
/// Emptying the cache waits for the device, so one guard does it no more often than this.
const MOST_RELEASES: u32 = 16;

/// Spares most requests the lock.
static HAS_IDLE: AtomicBool = AtomicBool::new(false);

/// The outsize blocks of one device.
#[derive(Default)]
pub(crate) struct Outsize {
    device: u8,
    smallest: u64,
    /// The addresses and sizes of those that lie free in the cache.
    idle: Vec<(usize, u64)>,
    frees: FxHashMap<u64, u32>,
    releases: u32,
}

impl Outsize {
    /// A block has been handed out or, if `change` is negative, freed.
    pub fn note(&mut self, device: u8, address: usize, change: i64) {
        let bytes = change.unsigned_abs();
        if device != self.device || self.releases >= MOST_RELEASES {
            return;
        }
        if change > 0 {
            self.idle.retain(|block| block.0 != address);
        } else if bytes >= self.smallest {
            let frees = self.frees.entry(bytes).or_default();
            *frees += 1;
            if *frees <= MOST_OF_A_SIZE {
                self.idle.push((address, bytes));
                HAS_IDLE.store(true, Relaxed);
            }
        }
    }

    /// Whether the cache has to be emptied before a request of `bytes`. It is then taken to be.
    fn takes_release(&mut self, bytes: u64) -> bool {
        let best_fit = self.idle.iter().map(|block| block.1).filter(|&size| size >= bytes).min();
        let is_due = best_fit.is_some_and(|size| size - bytes > size / 8);
        if is_due {
            self.idle.clear();
            self.releases += 1;
        }
        is_due
    }
}

/// The device whose cache has to be emptied before a request of `bytes`, if any.
pub(crate) fn release_before(bytes: u64) -> Option<u8> {
    if bytes <= SMALL_REQUEST || !HAS_IDLE.load(Relaxed) {
        return None;
    }
    let guards = &mut GAUGES.lock().outsize;
    let device =
        guards.iter_mut().flatten().find_map(|it| it.takes_release(bytes).then_some(it.device));
    HAS_IDLE.store(guards.iter().flatten().any(|it| !it.idle.is_empty()), Relaxed);
    device
}

/// Guards the segments of a hooked device's outsize blocks until it is dropped.
#[derive(Debug)]
pub struct SegmentGuard(usize);

impl SegmentGuard {
    /// Blocks of at least `smallest` bytes are outsize.
    pub fn new(device: u8, smallest: u64) -> SegmentGuard {
        let guards = &mut GAUGES.lock().outsize;
        let slot = vacancy(guards);
        guards[slot] = Some(Outsize { device, smallest, ..Outsize::default() });
        SegmentGuard(slot)
    }
}

impl Drop for SegmentGuard {
    fn drop(&mut self) {
        GAUGES.lock().outsize[self.0] = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rare_block_is_released_before_it_is_cut_up_but_not_before_it_is_reused() {
        let mut outsize = Outsize { smallest: 1000, ..Outsize::default() };
        outsize.note(0, 0x10, -999);
        assert!(!outsize.takes_release(100));
        let releases = [(); 6].map(|()| {
            outsize.note(0, 0x20, -4000);
            assert!(!outsize.takes_release(4000) && !outsize.takes_release(5000));
            outsize.takes_release(2000)
        });
        assert_eq!(releases, [true, true, true, true, false, false]);
    }
}
