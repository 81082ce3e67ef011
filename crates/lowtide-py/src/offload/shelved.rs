//! A saved tensor of an accelerator that is in a file. Its kernels cannot read it there, so its
//! storage is left empty. Only the tape holds that, and it asks for it through its `Buffer`.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lowtide_hooks::Shelf;
use lowtide_tape::Away;
use lowtide_text::Obstacle;
use lowtide_units::Bytes;
use pyo3::intern;
use pyo3::prelude::*;

use super::checks::differs;
use crate::bytes;
use crate::torch::bindings;

pub type SharedShelf = Arc<Mutex<Shelf>>;

pub fn locked(shelf: &SharedShelf) -> MutexGuard<'_, Shelf> {
    shelf.lock().unwrap_or_else(PoisonError::into_inner)
}

/// See the module's description.
pub struct Shelved {
    pub(super) away: Away,
    shelf: SharedShelf,
    place: Range<u64>,
    checksum: u64,
}

impl Shelved {
    /// Writes `storage` to `shelf`, and empties it.
    pub(super) fn new(
        shelf: &SharedShelf,
        storage: &Bound<'_, PyAny>,
    ) -> PyResult<Result<Shelved, Obstacle>> {
        // Far from the serial numbers of the tiers' blocks.
        static SERIAL: AtomicU64 = AtomicU64::new(1 << 63);
        let (py, torch) = (storage.py(), bindings(storage.py())?);
        let on_host = torch.unseen(py, || storage.call_method0(intern!(py, "cpu")))?;
        let place = match bytes::reading(&on_host, |bytes| locked(shelf).write(bytes))? {
            Ok(place) => place,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        let away =
            Away { block: SERIAL.fetch_add(1, Relaxed), bytes: Bytes(place.end - place.start) };
        let shelved =
            Shelved { away, shelf: shelf.clone(), place, checksum: bytes::checksum(&on_host)? };
        storage.call_method1(intern!(py, "resize_"), (0,))?;
        Ok(Ok(shelved))
    }

    /// Gives `storage` its bytes again.
    pub fn restore(&self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, torch) = (storage.py(), bindings(storage.py())?);
        let on_host = torch.helper(py, &torch.offload.allocate, (self.away.bytes.0, "cpu"))?;
        bytes::writing(&on_host, |bytes| locked(&self.shelf).read(&self.place, bytes))??;
        if bytes::checksum(&on_host)? != self.checksum {
            return Err(differs(py));
        }
        torch.unseen(py, || storage.call_method1(intern!(py, "resize_"), (self.away.bytes.0,)))?;
        torch.helper(py, &torch.offload.copy, (storage, on_host)).map(drop)
    }
}

impl Drop for Shelved {
    fn drop(&mut self) {
        locked(&self.shelf).free(self.place.clone());
    }
}
