//! Digests and lossless packings of raw bytes, with vector instructions chosen at run time.

mod bits;

pub use bits::{pack, packed_len, unpack};

/// A fast 64-bit digest that depends on the order of the bytes.
pub fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}
