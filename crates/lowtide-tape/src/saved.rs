//! The tensors that autograd saves for backward, known to the tape by their handles.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use lowtide_plan::{Position, ValueId};
use lowtide_units::{Bytes, Digest};
use rustc_hash::FxHashMap;
use slotmap::SecondaryMap;
use smallvec::SmallVec;

use crate::backend::StorageKey;

/// Names a saved tensor. Ids rise in the order of packing and are never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandleId(u64);

/// A saved tensor.
#[derive(Clone, Copy, Debug)]
pub struct Handle {
    /// `None` if the tape did not make the tensor, and so leaves it with the caller.
    pub value: Option<ValueId>,
    /// Its storage, if it has an ordinary one.
    pub key: Option<StorageKey>,
    /// The sequence number of the autograd node that saved it.
    pub node: u64,
    /// The position of the next op when it was packed.
    pub position: Position,
    /// The owner's number for the sharded unit that was running.
    pub unit: u64,
}

/// What one autograd node saved.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct NodeSaves {
    /// The largest saved tensor.
    pub largest: Bytes,
    /// A digest of their shapes.
    pub shapes: Digest,
    /// Forward allocations that its backward will probably repeat.
    pub hint: Bytes,
}

/// The handles on one value.
#[derive(Default)]
struct Claims {
    /// Those that the backward in progress has not unpacked, in the order of packing.
    waiting: SmallVec<[(HandleId, Position); 2]>,
    unpacked: SmallVec<[HandleId; 1]>,
}

/// The live handles, by id, by autograd node and by value.
#[derive(Default)]
pub struct Saved {
    handles: BTreeMap<HandleId, Handle>,
    nodes: FxHashMap<u64, (SmallVec<[HandleId; 4]>, NodeSaves)>,
    claims: SecondaryMap<ValueId, Claims>,
    /// What the backward in progress has unpacked.
    unpacked: Vec<HandleId>,
    next: HandleId,
    newest_node: u64,
    /// A hint for a node that has not saved anything yet.
    carried: (u64, Bytes),
}

impl Saved {
    /// The id that the next handle will get.
    pub fn next_id(&self) -> HandleId {
        self.next
    }

    /// How many handles there are.
    pub fn count(&self) -> usize {
        self.handles.len()
    }

    /// A handle, unless autograd has let go of it.
    pub fn get(&self, id: HandleId) -> Option<Handle> {
        self.handles.get(&id).copied()
    }

    /// Some of the handles, oldest first.
    pub fn range(
        &self,
        ids: impl RangeBounds<HandleId>,
    ) -> impl DoubleEndedIterator<Item = &Handle> {
        self.handles.range(ids).map(|(_, handle)| handle)
    }

    /// The handles of one node.
    pub fn of_node(&self, node: u64) -> &[HandleId] {
        self.nodes.get(&node).map_or(&[], |(handles, _)| handles)
    }

    /// What `node` saved, if anything.
    pub fn saves(&self, node: u64) -> Option<NodeSaves> {
        self.nodes.get(&node).map(|&(_, saves)| saves)
    }

    /// The handles on `value` that the backward in progress has not unpacked, oldest first.
    pub fn waiting(&self, value: ValueId) -> &[(HandleId, Position)] {
        self.claims.get(value).map_or(&[], |claims| &claims.waiting)
    }

    /// How many handles are on `value`.
    pub fn count_on(&self, value: ValueId) -> usize {
        self.claims.get(value).map_or(0, |claims| claims.waiting.len() + claims.unpacked.len())
    }

    /// Notes forward allocations that the backward of `node` will probably repeat. PyTorch's
    /// checkpoint repeats its `hidden` ops when it unpacks its inputs, the last thing saved here.
    pub fn hint(&mut self, node: u64, bytes: Bytes, hidden: bool) {
        let owner = if hidden && self.carried.0 != node && self.newest_node < node {
            self.carried = (node, Bytes::ZERO);
            self.newest_node
        } else {
            node
        };
        if let Some((_, saves)) = self.nodes.get_mut(&owner) {
            saves.hint += bytes;
        }
        if !self.nodes.contains_key(&node) {
            let earlier = if self.carried.0 == node { self.carried.1 } else { Bytes::ZERO };
            self.carried = (node, bytes + earlier);
        }
    }

    /// The backward in progress has had what `id` stands for.
    pub fn mark_unpacked(&mut self, id: HandleId) {
        let claims = self.get(id).and_then(|handle| self.claims.get_mut(handle.value?));
        if let Some(claims) = claims
            && let Ok(index) = claims.waiting.binary_search_by_key(&id, |&(handle, _)| handle)
        {
            claims.waiting.remove(index);
            claims.unpacked.push(id);
            self.unpacked.push(id);
        }
    }

    /// Backward has ended, so the handles that outlive it wait for another.
    pub fn rewind(&mut self) {
        for id in std::mem::take(&mut self.unpacked) {
            let claims = self.get(id).and_then(|handle| self.claims.get_mut(handle.value?));
            let Some(claims) = claims.filter(|it| !it.unpacked.is_empty()) else { continue };
            let again = claims.unpacked.drain(..).map(|id| (id, self.handles[&id].position));
            claims.waiting.extend(again);
            claims.waiting.sort_unstable();
        }
    }

    pub(crate) fn insert(&mut self, handle: Handle, bytes: Bytes, shape: Digest) -> HandleId {
        let id = self.next;
        self.next.0 += 1;
        self.handles.insert(id, handle);
        self.newest_node = handle.node;
        let (handles, saves) = self.nodes.entry(handle.node).or_default();
        handles.push(id);
        saves.largest.raise_to(bytes);
        saves.shapes = Digest::of((saves.shapes, shape));
        if self.carried.0 == handle.node {
            saves.hint += std::mem::take(&mut self.carried.1);
        }
        if let Some(claims) = handle.value.and_then(|value| self.claims.entry(value)) {
            claims.or_default().waiting.push((id, handle.position));
        }
        id
    }

    /// Returns the handle's value, and whether other handles are on it.
    pub(crate) fn remove(&mut self, id: HandleId) -> Option<(ValueId, bool)> {
        let handle = self.handles.remove(&id)?;
        let (handles, _) = self.nodes.get_mut(&handle.node)?;
        handles.retain(|other| *other != id);
        if handles.is_empty() {
            self.nodes.remove(&handle.node);
        }
        let Claims { waiting, unpacked } = &mut self.claims[handle.value?];
        if let Ok(index) = waiting.binary_search_by_key(&id, |&(handle, _)| handle) {
            waiting.remove(index);
        } else if let Some(index) = unpacked.iter().rposition(|&handle| handle == id) {
            unpacked.remove(index);
        }
        Some((handle.value?, !waiting.is_empty() || !unpacked.is_empty()))
    }

    /// A handle means its storage's latest value, as a saved tensor does in a plain step.
    pub(crate) fn repoint(&mut self, old: ValueId, new: ValueId) {
        let Some(claims) = self.claims.remove(old) else { return };
        for id in claims.waiting.iter().map(|(id, _)| id).chain(&claims.unpacked) {
            self.handles.entry(*id).and_modify(|handle| handle.value = Some(new));
        }
        self.claims.insert(new, claims);
    }
}
