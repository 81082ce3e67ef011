//! Digests, bit packing and FP8 rounding, with vector instructions chosen at run time.

mod bits;
pub mod fp8;

pub use bits::{pack, packed_len, unpack};

/// A fast 64-bit digest that depends on the order of the bytes.
pub fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}
