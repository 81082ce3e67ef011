//! What has happened to each live storage since the audit began.

use lowtide_audit::Site;
use lowtide_audit::recompute::{History, Origin};
use pyo3::prelude::*;
use pyo3::types::{PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::FxHashMap;

/// Keyed by the address of a storage's Python object, which lives as long as the storage.
#[derive(Default)]
pub struct Histories {
    storages: FxHashMap<usize, (Py<PyWeakrefReference>, History)>,
    next_id: u64,
}

impl Histories {
    /// The history of `storage`, which is empty if it has not been seen before.
    pub fn of(&mut self, storage: &Bound<'_, PyAny>) -> PyResult<&mut History> {
        let (py, key) = (storage.py(), storage.as_ptr() as usize);
        let is_alive = |reference: &Py<PyWeakrefReference>| reference.bind(py).upgrade().is_some();
        if self.storages.get(&key).is_some_and(|(reference, _)| !is_alive(reference)) {
            self.storages.remove(&key);
        }
        if self.storages.len() == self.storages.capacity() {
            self.storages.retain(|_, (reference, _)| is_alive(reference));
            self.storages.reserve(self.storages.len() + 1);
        }
        use std::collections::hash_map::Entry;
        let (_, history) = match self.storages.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                self.next_id += 1;
                let (id, origin) = (self.next_id, Origin::Unknown);
                let history = History { id, origin, birth: None, write: None, is_trainable: false };
                place.insert((PyWeakrefReference::new(storage)?.unbind(), history))
            }
        };
        Ok(history)
    }

    /// Records that an op has just made `storage`.
    pub fn born(
        &mut self,
        storage: &Bound<'_, PyAny>,
        origin: Origin,
        birth: (u64, Site),
    ) -> PyResult<&mut History> {
        let history = self.of(storage)?;
        (history.origin, history.birth) = (origin, Some(birth));
        Ok(history)
    }

    /// The history with this id, if its storage has not been forgotten.
    pub fn find(&self, id: u64) -> Option<History> {
        self.storages.values().map(|(_, history)| history).find(|it| it.id == id).cloned()
    }
}
