//! Digests, bit packing and FP8 rounding, with vector instructions chosen at run time.

mod bits;
mod checksum;
mod digest;
pub mod fp8;

pub use bits::{pack, packed_len, unpack};
pub use checksum::checksum;
pub use digest::{DigestPlan, Fold, WIDEST_ROW};
