//! One thread's deferred tensors, and what has to happen to them when their inputs may change.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use lowtide_budget::tiling;
use lowtide_tape::StorageKey;
use lowtide_tile::Body;
use lowtide_units::Bytes;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use rustc_hash::FxHashMap;

use super::backward::TiledNode;
use super::deferred::{Deferred, Fate, Reader};
use super::leaves::{Leaf, leaves_of};
use super::{Node, locked, pending};
use crate::shared::SharedSession;
use crate::tensors::{Parts, key_of};

/// See the module's description. It keeps nothing alive.
#[derive(Default)]
pub struct Registry {
    is_active: AtomicBool,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// Oldest first.
    deferred: Vec<Weak<Deferred>>,
    products: Vec<Weak<Node>>,
    /// A key may have passed to another storage, so each entry is checked.
    leaves: FxHashMap<StorageKey, Weak<Leaf>>,
    filled: FxHashMap<StorageKey, (Py<PyWeakrefReference>, Weak<Fate>)>,
    /// By sequence number, the autograd nodes of the open step's deferred ops.
    nodes: FxHashMap<u64, TiledNode>,
}

fn push_weak<T>(all: &mut Vec<Weak<T>>, new: &Arc<T>) {
    if all.len() == all.capacity() {
        all.retain(|it| it.strong_count() > 0);
    }
    all.push(Arc::downgrade(new));
}

impl Registry {
    /// Whether a write could matter.
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    pub(super) fn add_deferred(&self, deferred: &Arc<Deferred>) {
        self.is_active.store(true, Relaxed);
        push_weak(&mut locked(&self.entries).deferred, deferred);
    }

    pub(super) fn deferred(&self) -> Vec<Arc<Deferred>> {
        locked(&self.entries).deferred.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn add_product(&self, node: &Arc<Node>) {
        push_weak(&mut locked(&self.entries).products, node);
    }

    /// A deferred storage has been made as `storage`.
    pub(super) fn add_filled(&self, storage: &Bound<'_, PyAny>, fate: &Arc<Fate>) -> PyResult<()> {
        if fate.is_saved() {
            let entry = (PyWeakrefReference::new(storage)?.unbind(), Arc::downgrade(fate));
            locked(&self.entries).filled.insert(key_of(storage), entry);
        }
        Ok(())
    }

    /// Writes go unseen from here on, so autograd keeps the tensors that the user's code has made.
    pub(super) fn keep_filled(&self, py: Python<'_>) {
        let filled = std::mem::take(&mut locked(&self.entries).filled);
        for (storage, fate) in filled.into_values() {
            if let Some((storage, fate)) = storage.bind(py).upgrade().zip(fate.upgrade()) {
                *locked(&fate.written) = Some(storage.unbind());
            }
        }
    }

    pub(super) fn add_node(&self, sequence: u64, node: TiledNode) {
        locked(&self.entries).nodes.entry(sequence).or_insert(node);
    }

    pub(super) fn nodes(&self) -> FxHashMap<u64, TiledNode> {
        locked(&self.entries).nodes.clone()
    }

    fn leaf_on(&self, storage: &Bound<'_, PyAny>) -> Option<Arc<Leaf>> {
        let leaf = locked(&self.entries).leaves.get(&key_of(storage))?.upgrade()?;
        leaf.original(storage.py()).is_some_and(|it| it.is(storage)).then_some(leaf)
    }

    /// The leaf for the storage of `tensor`, as that is now.
    pub(super) fn leaf(
        &self,
        shared: &SharedSession,
        tensor: &Bound<'_, PyAny>,
        parts: &Parts<'_>,
    ) -> PyResult<Arc<Leaf>> {
        let is_intact = |leaf: &Arc<Leaf>| leaf.verify(tensor.py(), shared).is_ok();
        if let Some(leaf) = self.leaf_on(&parts.storage).filter(is_intact) {
            return Ok(leaf);
        }
        let leaf = Arc::new(Leaf::new(shared, tensor, parts)?);
        self.is_active.store(true, Relaxed);
        locked(&self.entries).leaves.insert(key_of(&parts.storage), Arc::downgrade(&leaf));
        Ok(leaf)
    }

    /// Something is about to write to `storage`, or could.
    pub fn before_write(&self, shared: &SharedSession, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = storage.py();
        let filled = locked(&self.entries).filled.remove(&key_of(storage));
        if let Some((weak, fate)) = filled
            && let Some(fate) = fate.upgrade()
            && weak.bind(py).upgrade().is_some_and(|it| it.is(storage))
        {
            *locked(&fate.written) = Some(storage.clone().unbind());
        }
        self.leaf_on(storage).map_or(Ok(()), |leaf| copy_leaf(py, shared, &leaf))
    }

    /// Frees the whole products that are `chosen`.
    pub(super) fn free_products(
        &self,
        py: Python<'_>,
        shared: &SharedSession,
        chosen: impl Fn(&Arc<Node>) -> bool,
    ) -> PyResult<()> {
        let products: Vec<_> =
            locked(&self.entries).products.iter().filter_map(Weak::upgrade).collect();
        for node in products.iter().filter(|node| chosen(node)) {
            if let Body::Whole(_, cache) = &node.body {
                cache.take(py, shared, node)?;
            }
        }
        Ok(())
    }

    /// Frees the tensors that the user's code holds from the leaves that are `at_risk`: by copying
    /// those, or by making the tensor if that takes less.
    pub(super) fn secure(
        &self,
        py: Python<'_>,
        shared: &SharedSession,
        at_risk: impl Fn(&Leaf) -> bool,
    ) -> PyResult<()> {
        for deferred in self.deferred() {
            let Some(node) = deferred.node() else { continue };
            let mut leaves = leaves_of([&node]);
            leaves.retain(|leaf| at_risk(leaf) && leaf.original(py).is_some());
            if leaves.iter().map(|leaf| leaf.bytes).sum::<u64>() > node.bytes() {
                deferred.fill(py, Reader { name: None, site: None })?;
            } else {
                leaves.iter().try_for_each(|leaf| copy_leaf(py, shared, leaf))?;
            }
        }
        Ok(())
    }

    /// The block is ending, after which writes go unseen. If it has failed, nothing more is made.
    pub fn end_block(
        &self,
        py: Python<'_>,
        shared: &SharedSession,
        has_failed: bool,
    ) -> PyResult<()> {
        if !self.is_active() {
            return Ok(());
        }
        let secured = match has_failed {
            true => Ok(()),
            false => pending::run_all(py, shared).and_then(|()| self.secure(py, shared, |_| true)),
        };
        let freed = self.free_products(py, shared, |_| true);
        self.keep_filled(py);
        let mut entries = locked(&self.entries);
        entries.nodes.clear();
        entries.leaves.retain(|_, leaf| leaf.strong_count() > 0);
        self.is_active.store(!entries.leaves.is_empty(), Relaxed);
        secured.and(if has_failed { Ok(()) } else { freed })
    }
}

pub(super) fn copy_leaf(py: Python<'_>, shared: &SharedSession, leaf: &Leaf) -> PyResult<()> {
    shared.with(py, |session| tiling::make_room(session, Bytes(leaf.bytes)))?;
    leaf.copy(py)
}
