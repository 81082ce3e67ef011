//! Lets records share the parts that repeat, as they do from layer to layer and in loops.

use std::sync::{Arc, Weak};

use lowtide_units::Digest;
use rustc_hash::FxHashMap;

/// It starts afresh when it knows so many, which costs only another copy of each.
const MOST_KNOWN: usize = 4096;

/// The latest item with each digest. It keeps none alive.
pub struct Interner<T>(FxHashMap<Digest, Weak<T>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Interner(FxHashMap::default())
    }
}

impl<T> Interner<T> {
    /// An earlier item that `is_same`, or else `item` itself.
    pub fn intern(&mut self, digest: Digest, item: T, is_same: impl Fn(&T, &T) -> bool) -> Arc<T> {
        if self.0.len() >= MOST_KNOWN {
            self.0.clear();
        }
        let known = self.0.entry(digest).or_default();
        known.upgrade().filter(|known| is_same(known, &item)).unwrap_or_else(|| {
            let item = Arc::new(item);
            *known = Arc::downgrade(&item);
            item
        })
    }
}
