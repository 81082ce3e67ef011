//! What a budget needs to know about its device.

use lowtide_ops::Speeds;
use lowtide_text::Counting;
use lowtide_units::{Bytes, Nanos};

/// Tells devices apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceTag(pub u32);

/// See the module's description.
#[derive(Clone, Debug)]
pub struct DeviceProfile {
    /// As in `cuda:0`.
    pub name: String,
    /// Matches the tags of the storages on it.
    pub tag: DeviceTag,
    /// What its meter sees.
    pub counting: Counting,
    /// How fast it is; `None` if a host timer measures its ops.
    pub speeds: Option<Speeds>,
    /// How much the same work may differ from run to run, through rounding in the allocator.
    pub jitter: Bytes,
    /// What a matrix product may borrow besides its results.
    pub workspace: Bytes,
    /// A checksum borrows up to one part in this many of what it reads; `None` if it needs none.
    pub checksum_share: Option<u64>,
    /// Smaller values are not worth a checksum.
    pub smallest_freed: Bytes,
    /// The hundredths of its free memory that `"auto"` leaves for fragmentation.
    pub margin: u64,
    /// Any op can go on after a refusal, if something is freed.
    pub survives_refusals: bool,
}

impl DeviceProfile {
    /// Whether each op has finished when its call returns.
    pub fn is_synchronous(&self) -> bool {
        self.speeds.is_none()
    }

    pub(crate) fn counts_exactly(&self) -> bool {
        self.counting == Counting::Exact
    }

    /// What the kernels take to digest a saved value twice: when it is freed, and when it is replayed.
    pub(crate) fn checksum_cost(&self, bytes: Bytes) -> Nanos {
        self.speeds.map_or(Nanos(bytes.0 / 10), |speeds| speeds.transfer_nanos(2, bytes * 2))
    }
}
