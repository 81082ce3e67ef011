//! What has happened to each live storage since the audit began.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::{History, Origin};
use crate::{IsAlive, Tensor};

#[derive(Default)]
pub(super) struct Histories {
    storages: FxHashMap<usize, (IsAlive, History)>,
    next_id: u64,
}

impl Histories {
    /// The history of `tensor`'s storage, which is empty if that has not been seen before.
    pub fn of<T: Tensor>(&mut self, tensor: &T) -> Result<&mut History, T::Error> {
        let key = tensor.storage_id();
        if self.storages.get(&key).is_some_and(|(is_alive, _)| !is_alive()) {
            self.storages.remove(&key);
        }
        if self.storages.len() == self.storages.capacity() {
            self.storages.retain(|_, (is_alive, _)| is_alive());
            self.storages.reserve(self.storages.len() + 1);
        }
        let (_, history) = match self.storages.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                self.next_id += 1;
                let (id, origin) = (self.next_id, Origin::Unknown);
                let history = History { id, origin, birth: None, write: None, is_trainable: false };
                place.insert((tensor.weak_storage()?, history))
            }
        };
        Ok(history)
    }

    /// The history with this id, if its storage has not been forgotten.
    pub fn find(&self, id: u64) -> Option<History> {
        self.storages.values().map(|(_, history)| history).find(|it| it.id == id).cloned()
    }
}
