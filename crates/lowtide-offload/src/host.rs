//! How much memory a machine can spare.

use lowtide_units::Bytes;

const USUAL_RESERVE: Bytes = Bytes(4 << 30);

/// The host's memory, or its container's if that is less.
#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    /// All of it.
    pub total: Bytes,
    /// What could still be taken.
    pub available: Bytes,
    /// How many training processes share it.
    pub ranks: u64,
}

impl HostMemory {
    /// What is left to the rest of the machine. Pinned memory cannot be swapped out for it.
    pub fn reserve(&self) -> Bytes {
        (self.total / 100 * 15).max(USUAL_RESERVE.min(self.total / 4))
    }

    /// How much more a process may pin, if it has pinned `held` already.
    pub fn spare(&self, held: Bytes) -> Bytes {
        let share = self.total.above(self.reserve()) / self.ranks.max(1);
        share.above(held).min(self.available.above(self.reserve()))
    }
}
