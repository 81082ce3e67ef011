//! The tensors that autograd saves for backward, known to the tape by their handles.

use std::collections::BTreeMap;
use std::ops::Range;

use lowtide_plan::ValueId;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::backend::{Backend, Done, StorageKey};
use crate::forecast::{Saves, digest};
use crate::tape::Tape;
use crate::units::Unit;
use crate::values::Origin;
use lowtide_ops::TensorShape;

/// Names a saved tensor. Ids rise in the order of packing and are never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandleId(pub(crate) u64);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Handle {
    /// `None` if the tape did not make the tensor, and so leaves it with the caller.
    pub value: Option<ValueId>,
    /// The sequence number of the autograd node that saved it.
    pub node: u64,
    /// The position of the next op when it was packed.
    pub position: u64,
    pub unit: Unit,
}

#[derive(Default)]
struct Group {
    handles: SmallVec<[HandleId; 4]>,
    saves: Saves,
}

/// The live handles, and their grouping by autograd node.
#[derive(Default)]
pub(crate) struct SavedTensors {
    handles: BTreeMap<HandleId, Handle>,
    groups: FxHashMap<u64, Group>,
    next: u64,
    newest_node: u64,
    /// A hint for a node that has not saved anything yet.
    carried: (u64, u64),
    /// The sums of the sizes, and of their squares, of droppable values saved so far.
    sizes: (f64, f64),
}

impl SavedTensors {
    pub fn len(&self) -> usize {
        self.handles.len()
    }

    pub fn next_id(&self) -> HandleId {
        HandleId(self.next)
    }

    pub fn get(&self, id: HandleId) -> Option<Handle> {
        self.handles.get(&id).copied()
    }

    pub fn between(&self, first: HandleId, last: HandleId) -> impl Iterator<Item = ValueId> + '_ {
        self.handles.range(first.min(last)..=last).filter_map(|(_, handle)| handle.value)
    }

    pub fn newest(&self) -> impl Iterator<Item = &Handle> {
        self.handles.values().rev()
    }

    pub fn any_in(&self, handles: Range<HandleId>) -> bool {
        self.handles.range(handles).next().is_some()
    }

    pub fn of_node(&self, node: u64) -> &[HandleId] {
        self.groups.get(&node).map_or(&[], |group| &group.handles)
    }

    pub fn saves(&self, node: u64) -> Option<Saves> {
        self.groups.get(&node).map(|group| group.saves)
    }

    pub fn repoint(&mut self, id: HandleId, value: ValueId) {
        self.handles.entry(id).and_modify(|handle| handle.value = Some(value));
    }

    /// Notes forward allocations that the backward of `node` will probably repeat. A stock
    /// checkpoint repeats its `hidden` ops when it unpacks its inputs, the last thing saved here.
    pub fn hint(&mut self, node: u64, bytes: u64, hidden: bool) {
        let owner = if hidden && self.carried.0 != node && self.newest_node < node {
            self.carried = (node, 0);
            self.newest_node
        } else {
            node
        };
        if let Some(group) = self.groups.get_mut(&owner) {
            group.saves.hint += bytes;
        }
        if !self.groups.contains_key(&node) {
            self.carried = (node, bytes + if self.carried.0 == node { self.carried.1 } else { 0 });
        }
    }

    /// What to keep of `remaining` saved bytes when aiming for the lowest peak. With three extra
    /// forwards, a chain of `n` equal values can be reversed with about the cube root of `6n`.
    pub fn frugal_allowance(&self, remaining: u64) -> u64 {
        let (sum, squares) = self.sizes;
        let typical = squares / sum.max(1.0);
        (typical * (6.0 * remaining as f64 / typical.max(1.0)).cbrt()) as u64
    }

    fn insert(&mut self, handle: Handle, shape: &TensorShape) -> HandleId {
        let id = self.next_id();
        self.next += 1;
        self.handles.insert(id, handle);
        self.newest_node = handle.node;
        let group = self.groups.entry(handle.node).or_default();
        group.handles.push(id);
        group.saves.largest = group.saves.largest.max(shape.bytes());
        group.saves.shapes = digest((group.saves.shapes, shape));
        if self.carried.0 == handle.node {
            group.saves.hint += std::mem::take(&mut self.carried.1);
        }
        id
    }

    fn remove(&mut self, id: HandleId) -> Option<Handle> {
        let handle = self.handles.remove(&id)?;
        let group = &mut self.groups.get_mut(&handle.node)?.handles;
        group.retain(|other| *other != id);
        if group.is_empty() {
            self.groups.remove(&handle.node);
        }
        Some(handle)
    }

    pub fn forget_sizes(&mut self) {
        self.sizes = (0.0, 0.0);
    }
}

impl<B: Backend> Tape<B> {
    /// Whether the tape made this storage, and will look after it if it is saved.
    pub fn owns(&self, key: StorageKey) -> bool {
        self.links.get(&key).is_some_and(|&id| self.entries[id].origin == Origin::Made)
    }

    /// The tape's reference to a storage.
    pub fn buffer(&self, key: StorageKey) -> Option<&B::Buffer> {
        self.entries[*self.links.get(&key)?].buffer.as_ref()
    }

    /// Notes that `node` saves a tensor. Unless the tape [owns](Tape::owns) `key`, the caller
    /// keeps the tensor, and the handle only marks a moment at which the tape can make room.
    pub fn pack(&mut self, key: Option<StorageKey>, shape: &TensorShape, node: u64) -> HandleId {
        let value = key.filter(|&key| self.owns(key)).map(|key| self.links[&key]);
        value.into_iter().for_each(|id| self.fence(id));
        let value = value.map(|id| self.offer_packing(id));
        self.trace_save();
        let position = self.graph.next_position();
        let handle = self.saved.insert(Handle { value, node, position, unit: self.unit() }, shape);
        if let Some(id) = value {
            if !self.entries[id].is_saved() && !self.is_root(id) {
                let bytes = self.graph[id].bytes() as f64;
                self.saved.sizes = (self.saved.sizes.0 + bytes, self.saved.sizes.1 + bytes * bytes);
            }
            self.edit(id, |tape| tape.entries[id].waiting.push((handle, position)));
            self.claim(id, false);
        }
        handle
    }

    /// Autograd has let go of a handle. `written`: backward wrote into the tensor that it got.
    pub fn release_handle(&mut self, id: HandleId, written: bool) -> Done<(), B> {
        let Some(value) = self.saved.remove(id).and_then(|handle| handle.value) else {
            return Ok(());
        };
        let sampled = self.sample();
        self.edit(value, |tape| {
            let entry = &mut tape.entries[value];
            if let Ok(index) = entry.waiting.binary_search_by_key(&id, |&(handle, _)| handle) {
                entry.waiting.remove(index);
            } else if let Some(index) = entry.served.iter().rposition(|&handle| handle == id) {
                entry.served.remove(index);
            }
        });
        let reference = self.reference(value);
        if written && self.graph[value].is_resident() {
            self.spoil(value);
        }
        self.review(reference)?;
        self.poll()?;
        if !self.recording && self.saved.len() == 0 {
            self.forget_unsaved();
        }
        sampled.and_then(|()| self.open_step_if_offered())
    }
}
