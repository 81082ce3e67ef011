//! Hands the last few small blocks that were freed to the next tensors of their size.
//!
//! glibc wants room for the alignment too, so the hole that a tensor leaves is too small for another
//! like it. With long-lived records on both sides, the heap then grows by every tensor ever made.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;

/// The sizes worth keeping. Records fill the holes that smaller blocks leave.
pub(crate) const SPARE_SIZES: Range<usize> = 256..crate::pool::SMALLEST_BLOCK;
/// PyTorch's, on most processors.
pub(crate) const ALIGNMENT: usize = 64;
const MOST_SPARES: usize = 32;

/// Memory from `malloc` that nobody else refers to.
pub(crate) struct Block {
    address: usize,
    len: usize,
}

impl Block {
    /// # Safety
    /// `malloc` has given out `len` bytes at `address`, and their owner gives them up.
    pub unsafe fn new(address: usize, len: usize) -> Block {
        Block { address, len }
    }
}

#[cfg(unix)]
impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: see `Block::new`.
        unsafe { libc::free(self.address as *mut libc::c_void) }
    }
}

/// Oldest first.
pub(crate) struct Spares {
    blocks: VecDeque<Block>,
    bytes: usize,
}

impl Spares {
    pub const fn new() -> Spares {
        Spares { blocks: VecDeque::new(), bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn put(&mut self, block: Block) {
        self.bytes += block.len;
        self.blocks.push_back(block);
    }

    /// The address of a block that `malloc` could have given for these. The caller has to free it.
    pub fn take(&mut self, bytes: usize, alignment: usize) -> Option<usize> {
        let suits = |block: &Block| {
            block.len.checked_sub(bytes).is_some_and(|slack| slack < ALIGNMENT)
                && block.address.is_multiple_of(alignment)
        };
        let block = self.blocks.remove(self.blocks.iter().rposition(suits)?)?;
        self.bytes -= block.len;
        Some(std::mem::ManuallyDrop::new(block).address)
    }

    /// Frees the oldest, until they are few and fit in `room`.
    pub fn trim(&mut self, room: u64) {
        while self.blocks.len() > MOST_SPARES || self.bytes as u64 > room {
            self.bytes -= self.blocks.pop_front().map_or(self.bytes, |block| block.len);
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn block(len: usize) -> Block {
        let mut address = std::ptr::null_mut();
        // SAFETY: the call is given a place for the address, and nobody else has the block.
        unsafe {
            assert_eq!(libc::posix_memalign(&mut address, ALIGNMENT, len), 0);
            Block::new(address as usize, len)
        }
    }

    #[test]
    fn a_block_serves_once_and_only_about_its_own_size() {
        let (mut spares, spare) = (Spares::new(), block(4104));
        let address = spare.address;
        spares.put(spare);
        assert_eq!([4105, 2048].map(|bytes| spares.take(bytes, ALIGNMENT)), [None, None]);
        assert_eq!([4096, 4096].map(|bytes| spares.take(bytes, ALIGNMENT)), [Some(address), None]);
        // SAFETY: `take` has given it up.
        drop(unsafe { Block::new(address, 4104) });
    }

    #[test]
    fn they_are_few_and_fit_their_room() {
        let mut spares = Spares::new();
        (0..100).for_each(|_| spares.put(block(1000)));
        for (room, left) in [(u64::MAX, MOST_SPARES * 1000), (2500, 2000), (0, 0)] {
            spares.trim(room);
            assert_eq!(spares.bytes(), left);
        }
    }
}
