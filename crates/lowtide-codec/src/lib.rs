//! Digests, bit packing and FP8 rounding, with vector instructions chosen at run time.

mod bits;
mod digest;
pub mod fp8;

pub use bits::{pack, packed_len, unpack};
pub use digest::{DigestPlan, Fold, WIDEST_ROW};

/// A fast 64-bit digest that depends on the order of the bytes.
pub fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}
