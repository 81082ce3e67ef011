//! Checks that an accelerator's transfers keep their bytes.
//!
//! A checksum of a block is compared with the last one that the step has of it. So a copy vouches
//! for the one before, and the tier's own side is read only where no second copy is made.

use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::outlet::Outlet;
use crate::checksums::{self, Digest, Pages};
use crate::devices::Device;
use crate::errors::replay_error;
use crate::tensors::bytes_of;

/// The last checksum of a block.
struct Witness {
    digest: Digest,
    /// Another has been compared with it, or it was taken before the bytes left.
    is_confirmed: bool,
}

/// See the module's description. A full device has no room for a checksum, and nothing can leave it
/// without one, so the `outlet` serves what it refuses.
pub struct Checks {
    outlet: Arc<Outlet>,
    device: Arc<Device>,
    pages: Pages,
    witnesses: FxHashMap<u64, Witness>,
    pending: Vec<[Digest; 2]>,
}

pub fn differs(py: Python<'_>) -> PyErr {
    replay_error(py, lowtide_text::transfer_differs().into())
}

impl Checks {
    pub fn new(outlet: Arc<Outlet>, device: Arc<Device>) -> Checks {
        let (pages, witnesses, pending) = Default::default();
        Checks { outlet, device, pages, witnesses, pending }
    }

    /// Queues a checksum on the current stream.
    pub fn digest(&mut self, storage: &Bound<'_, PyAny>) -> PyResult<Digest> {
        self.outlet.serving(|| self.pages.digest(storage, bytes_of(storage)?, &self.device))
    }

    /// `storage` has the bytes of `block`. It `is_original` if it is where they have come from.
    pub fn witness(
        &mut self,
        block: u64,
        storage: &Bound<'_, PyAny>,
        is_original: bool,
    ) -> PyResult<()> {
        let (digest, earlier) = (self.digest(storage)?, self.witnesses.remove(&block));
        let is_confirmed = is_original || earlier.is_some();
        self.pending.extend(earlier.map(|it| [digest.clone(), it.digest]));
        self.witnesses.insert(block, Witness { digest, is_confirmed });
        Ok(())
    }

    /// `storage` should have this checksum.
    pub fn expect(&mut self, storage: &Bound<'_, PyAny>, expected: Digest) -> PyResult<()> {
        let found = self.digest(storage)?;
        self.pending.push([found, expected]);
        Ok(())
    }

    /// The blocks of which there is only one checksum, and that of a copy.
    pub fn unconfirmed(&self) -> impl Iterator<Item = u64> {
        self.witnesses.iter().filter(|it| !it.1.is_confirmed).map(|it| *it.0)
    }

    pub fn knows(&self, block: u64) -> bool {
        self.witnesses.contains_key(&block)
    }

    pub fn forget(&mut self, block: u64) {
        self.witnesses.remove(&block);
    }

    /// Waits for the device, and raises unless both checksums of each pair are the same.
    pub fn compare(&self, py: Python<'_>, pairs: &[[Digest; 2]]) -> PyResult<()> {
        if pairs.is_empty() {
            return Ok(());
        }
        let mismatch = self.outlet.serving(|| checksums::first_mismatch(py, pairs))?;
        mismatch.map_or(Ok(()), |_| Err(differs(py)))
    }

    /// See [`lowtide_tape::Mover::settle`].
    pub fn settle(&mut self, py: Python<'_>, is_final: bool) -> PyResult<()> {
        if is_final {
            self.witnesses.clear();
        }
        let pending = std::mem::take(&mut self.pending);
        self.compare(py, &pending)
    }
}
