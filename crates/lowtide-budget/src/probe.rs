//! The measurement of one fixed event's growth.

use lowtide_units::{Bytes, Digest};

/// See the module's description. Its sizes leave out what could be freed.
#[derive(Clone, Copy)]
pub(crate) struct Probe {
    pub work: Digest,
    /// The bytes in use when the work began.
    pub base: Bytes,
    /// Bytes released since. They count, because they might be kept next time.
    pub released: Bytes,
    pub growth: Bytes,
    pub reserved: Bytes,
}

impl Probe {
    pub fn new(work: Digest, base: Bytes, reserved: Bytes) -> Probe {
        Probe { work, base, released: Bytes::ZERO, growth: Bytes::ZERO, reserved }
    }

    /// The most that the work is expected to have in use from now on.
    pub fn estimate(&self) -> Bytes {
        (self.base + self.reserved).above(self.released)
    }

    /// The work has had `busy` bytes in use. Returns its growth so far.
    pub fn note(&mut self, busy: Bytes) -> Bytes {
        self.growth.raise_to((busy + self.released).above(self.base));
        self.growth
    }
}
