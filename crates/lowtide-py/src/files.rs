//! The CUDA allocator model one request at a time, so that it can be held against the real one.

use lowtide_timeline::Lane;
use lowtide_timeline::cuda::{self, Placed, Settings};
use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

#[pyo3::pymodule(submodule, name = "files")]
pub mod exports {
    #[pymodule_export]
    use super::Allocator;
}

#[pyclass(module = "lowtide._native.files")]
pub struct Allocator {
    model: cuda::Allocator,
    live: FxHashMap<u64, Placed>,
}

#[pymethods]
impl Allocator {
    #[new]
    fn new(settings: &str, capacity: u64) -> PyResult<Allocator> {
        let settings =
            Settings::parse(settings).map_err(|it| PyValueError::new_err(it.to_string()))?;
        Ok(Allocator {
            model: cuda::Allocator::new(settings, capacity),
            live: FxHashMap::default(),
        })
    }

    /// The block's address, or None if it is refused.
    fn alloc(&mut self, size: u64, stream: u32) -> Option<u64> {
        let placed = self.model.alloc(size, Lane { stream, pool: 0 }).ok()?;
        self.live.insert(placed.address, placed);
        Some(placed.address)
    }

    /// If `deferred`, the block stays unusable until the cache is released.
    fn free(&mut self, address: u64, deferred: bool) -> PyResult<()> {
        let placed = self.live.remove(&address).ok_or_else(|| PyKeyError::new_err(address))?;
        if deferred {
            self.model.defer(placed);
        } else {
            self.model.free(placed);
        }
        Ok(())
    }

    fn empty_cache(&mut self) {
        self.model.empty_cache();
    }

    /// Active and reserved bytes.
    fn levels(&self) -> (u64, u64) {
        (self.model.active(), self.model.reserved())
    }
}
