//! Sizes that count for as long as their tensors live.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lowtide_units::Bytes;

/// A sum of sizes, each of which counts for as long as its [`Counted`] lives.
#[derive(Clone, Default)]
pub struct Count(Arc<Sum>);

#[derive(Default)]
struct Sum {
    now: AtomicU64,
    most: AtomicU64,
}

/// See [`Count`].
pub struct Counted(Count, Bytes);

impl Count {
    /// Adds `bytes`.
    pub fn add(&self, bytes: Bytes) -> Counted {
        self.0.most.fetch_max(self.0.now.fetch_add(bytes.0, Relaxed) + bytes.0, Relaxed);
        Counted(self.clone(), bytes)
    }

    /// The sum.
    pub fn get(&self) -> Bytes {
        Bytes(self.0.now.load(Relaxed))
    }

    /// The most that it has been since the last call.
    pub fn take_most(&self) -> Bytes {
        Bytes(self.0.most.swap(0, Relaxed)).max(self.get())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.now.fetch_sub(self.1.0, Relaxed);
    }
}
