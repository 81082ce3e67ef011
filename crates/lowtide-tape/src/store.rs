//! The values, their buffers and the ops that make them. Nothing else changes where a value lives.
//!
//! The store holds a reference to every storage that a recorded op makes, and *polls* them to see
//! when it has become the sole owner. Freeing only ever releases that one reference.

use lowtide_plan::{Graph, Locks, NewOp, OpId, Residence, ValueId};
use lowtide_text::HolderKind;
use lowtide_units::{Bytes, Nanos};
use rustc_hash::FxHashMap;
use slotmap::SecondaryMap;
use smallvec::SmallVec;

use crate::backend::{Backend, Done, Site, StorageKey};
use crate::holdings::Holdings;

/// Each poll looks at this many of the newest shared values, and now and then at all of them.
const POLL_WINDOW: usize = 512;
/// So many going at once suggests that a long list was deleted.
const MASS_RELEASE: usize = 8;

pub(crate) type ValueIds = SmallVec<[ValueId; 8]>;

/// Where a value's storage came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// An op that the tape saw.
    Made,
    /// Somewhere else; the tape refers to the original.
    Borrowed,
    /// Somewhere else; the tape has its own copy.
    Copied,
}

/// What has happened to a value, for whoever measures the iteration.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// Its user has let go of it.
    Released(ValueId),
    /// Its buffer is no longer the tape's to keep.
    Lost(ValueId),
    /// It has become a root, while it had this residence.
    Rooted(ValueId, Residence),
}

/// How to run an op again.
pub struct Recipe<B: Backend> {
    /// What to run.
    pub call: B::Call,
    /// Where it first ran.
    pub site: Site,
    /// Its thread chose its kernel by timing several.
    pub is_autotuned: bool,
    /// It reads only some rows of its input.
    pub is_lookup: bool,
}

/// The bytes of all the storages that the tape has seen made, and of those that it has freed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Turnover {
    /// By ops, replays and copies.
    pub made: Bytes,
    /// While nobody else held them.
    pub freed: Bytes,
}

struct Slot<B: Backend> {
    origin: Origin,
    /// Boxed, since most values on a long tape are absent.
    buffer: Option<Box<B::Buffer>>,
    key: Option<StorageKey>,
    /// For a linked copy: keeps the original's key from being used again.
    original: Option<Box<B::Buffer>>,
    /// The store's epoch when an outside value was last known to be current.
    epoch: u64,
    maker: u32,
    is_saved: bool,
    /// Backward holds an approximation in its place.
    is_approximated: bool,
    /// Its buffer takes none of the device's memory.
    is_offloaded: bool,
    /// The resident buffer comes from a replay.
    is_replayed: bool,
    /// Allocated, but not yet written by any op that the tape saw.
    is_uninitialized: bool,
}

/// See the module's description.
pub struct Store<B: Backend> {
    graph: Graph,
    slots: SecondaryMap<ValueId, Slot<B>>,
    /// By [`OpId::index`].
    recipes: Vec<Option<Recipe<B>>>,
    /// The value that each storage in the store's hands holds now.
    links: FxHashMap<StorageKey, ValueId>,
    /// Values that were made here and that somebody else still holds, oldest first.
    shared: Vec<ValueId>,
    polls_since_full: usize,
    /// Copies of outside tensors that are still linked to their originals.
    linked_copies: Vec<ValueId>,
    holdings: Holdings,
    plain_saved_bytes: Bytes,
    turnover: Turnover,
    /// Goes up whenever writes may have happened unseen.
    epoch: u64,
    changes: Vec<Change>,
}

impl<B: Backend> Store<B> {
    pub(crate) fn new() -> Self {
        Store {
            graph: Graph::default(),
            slots: SecondaryMap::new(),
            recipes: Vec::new(),
            links: FxHashMap::default(),
            shared: Vec::new(),
            polls_since_full: 0,
            linked_copies: Vec::new(),
            holdings: Holdings::default(),
            plain_saved_bytes: Bytes::ZERO,
            turnover: Turnover::default(),
            epoch: 0,
            changes: Vec::new(),
        }
    }

    /// The values and ops.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Who holds the bytes.
    pub fn holdings(&self) -> &Holdings {
        &self.holdings
    }

    /// The bytes that a plain step would hold for backward, of those that could be freed.
    pub fn plain_saved_bytes(&self) -> Bytes {
        self.plain_saved_bytes
    }

    /// See [`Turnover`].
    pub fn turnover(&self) -> Turnover {
        self.turnover
    }

    /// The value that a storage holds now.
    pub fn value_at(&self, key: StorageKey) -> Option<ValueId> {
        self.links.get(&key).copied()
    }

    /// How `op` runs again.
    pub fn recipe(&self, op: OpId) -> &Recipe<B> {
        self.recipes[op.index()].as_ref().expect("each op on record has a recipe")
    }

    /// Where the op that makes `id` first ran, unless it is a root.
    pub fn site_of(&self, id: ValueId) -> Option<Site> {
        self.graph[id].producer().map(|op| self.recipe(op).site)
    }

    /// The [maker](crate::Makers) under which its bytes are counted.
    pub(crate) fn maker_of(&self, id: ValueId) -> u32 {
        self.slots[id].maker
    }

    /// Its buffer, if it is resident.
    pub fn buffer(&self, id: ValueId) -> Option<&B::Buffer> {
        self.slots[id].buffer.as_deref()
    }

    /// Where its storage came from.
    pub fn origin(&self, id: ValueId) -> Origin {
        self.slots[id].origin
    }

    /// Whether it cannot be made again.
    pub fn is_root(&self, id: ValueId) -> bool {
        self.graph[id].producer().is_none()
    }

    /// Whether some recorded op reads it.
    pub fn is_read(&self, id: ValueId) -> bool {
        self.graph[id].readers().len() > 0
    }

    /// Whether autograd has a handle on it.
    pub fn is_saved(&self, id: ValueId) -> bool {
        self.slots[id].is_saved
    }

    /// Whether its buffer comes from a replay.
    pub fn is_replayed(&self, id: ValueId) -> bool {
        self.slots[id].is_replayed
    }

    /// Whether it was allocated, and no op that the tape saw has written it.
    pub fn is_uninitialized(&self, id: ValueId) -> bool {
        self.slots[id].is_uninitialized
    }

    /// Whether it is a storage that others can write, and that some recorded op reads.
    pub fn is_exposed(&self, id: ValueId) -> bool {
        self.slots[id].key.is_some() && self.is_read(id)
    }

    /// Whether it is still on record, and no root.
    pub fn may_be_remade(&self, id: ValueId) -> bool {
        self.graph.contains(id) && !self.is_root(id)
    }

    /// Whether it is still on record, and a plan would be free to make it again.
    pub fn is_plannable(&self, id: ValueId) -> bool {
        self.graph.contains(id) && self.graph[id].is_plannable()
    }

    /// The values that storages hold now.
    pub fn linked(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.links.values().copied()
    }

    /// Whether it is still on record, and could be freed now and made again later.
    pub fn may_free(&self, id: ValueId) -> bool {
        self.graph.contains(id) && self.graph[id].is_freeable() && !self.graph[id].is_locked()
    }

    pub(crate) fn locks(&mut self) -> Locks<'_> {
        self.graph.locks()
    }

    pub(crate) fn mark_peak(&mut self) {
        self.holdings.mark_peak();
    }

    pub(crate) fn changes(&mut self) -> &mut Vec<Change> {
        &mut self.changes
    }

    pub(crate) fn shared(&self) -> &[ValueId] {
        &self.shared
    }

    /// Adds a root. Others may hold it if it has a `key`, unless it is a copy.
    pub(crate) fn add(
        &mut self,
        bytes: Bytes,
        maker: u32,
        origin: Origin,
        buffer: Option<B::Buffer>,
        key: Option<StorageKey>,
    ) -> ValueId {
        let residence = match buffer {
            None => Residence::Absent,
            Some(_) if key.is_none() || origin == Origin::Copied => Residence::Private,
            Some(_) => Residence::Shared,
        };
        let id = self.graph.add_value(bytes, residence);
        if buffer.is_some() && origin != Origin::Borrowed {
            self.turnover.made += bytes;
        }
        let slot = Slot {
            origin,
            buffer: buffer.map(Box::new),
            key,
            original: None,
            epoch: self.epoch,
            maker,
            is_saved: false,
            is_approximated: false,
            is_offloaded: false,
            is_replayed: false,
            is_uninitialized: false,
        };
        self.slots.insert(id, slot);
        self.links.extend(key.map(|key| (key, id)));
        if residence == Residence::Shared && origin == Origin::Made {
            self.shared.push(id);
        }
        self.count(id, true);
        id
    }

    /// Lets the copy `id` stand for `original` until either is written.
    pub(crate) fn link_copy(&mut self, id: ValueId, original: B::Buffer) {
        self.slots[id].original = Some(Box::new(original));
        self.linked_copies.push(id);
    }

    /// Gives roots a producer.
    pub(crate) fn add_op(&mut self, op: NewOp, recipe: Recipe<B>, is_uninitialized: bool) -> OpId {
        let results: ValueIds = op.outputs.iter().flatten().copied().collect();
        results.iter().for_each(|&id| self.count(id, false));
        let op = self.graph.add_op(op);
        self.put_recipe(op, recipe);
        for id in results {
            self.slots[id].is_uninitialized = is_uninitialized;
            self.count(id, true);
        }
        op
    }

    /// Makes the root `to` another form of `from`, as if that had followed the making of `from`.
    pub(crate) fn add_conversion(
        &mut self,
        (from, to): (ValueId, ValueId),
        call: B::Call,
        cost: Nanos,
    ) {
        let Some(earlier) = self.graph[from].producer() else { return };
        let op = NewOp::converting(from, to, cost, self.graph[to].bytes());
        let op = self.edit(to, |store| store.graph.insert_op(op, earlier));
        self.put_recipe(
            op,
            Recipe { call, site: self.recipe(earlier).site, is_autotuned: false, is_lookup: false },
        );
    }

    fn put_recipe(&mut self, op: OpId, recipe: Recipe<B>) {
        if op.index() >= self.recipes.len() {
            self.recipes.resize_with(op.index() + 1, || None);
        }
        self.recipes[op.index()] = Some(recipe);
    }

    pub(crate) fn move_readers(&mut self, old: ValueId, new: ValueId) {
        self.graph.move_readers(old, new);
    }

    pub(crate) fn set_saved(&mut self, id: ValueId, is_saved: bool) {
        self.edit(id, |store| store.slots[id].is_saved = is_saved);
    }

    pub(crate) fn set_approximated(&mut self, id: ValueId, is_approximated: bool) {
        self.edit(id, |store| store.slots[id].is_approximated = is_approximated);
    }

    pub(crate) fn set_offloaded(&mut self, id: ValueId, is_offloaded: bool) {
        self.edit(id, |store| store.slots[id].is_offloaded = is_offloaded);
    }

    pub(crate) fn set_residence(&mut self, id: ValueId, residence: Residence) {
        self.edit(id, |store| store.graph.set_residence(id, residence));
    }

    /// Backward is about to hold a resident value.
    pub(crate) fn lend(&mut self, id: ValueId) {
        if self.graph[id].residence() != Residence::Shared {
            self.set_residence(id, Residence::Shared);
            self.shared.push(id);
        }
    }

    /// Gives an absent value a buffer. One that has a `key` comes from a replay.
    pub(crate) fn put_buffer(&mut self, id: ValueId, buffer: B::Buffer, key: Option<StorageKey>) {
        self.links.extend(key.map(|key| (key, id)));
        self.turnover.made += self.graph[id].bytes();
        let slot = &mut self.slots[id];
        (slot.buffer, slot.key, slot.is_replayed) = (Some(Box::new(buffer)), key, key.is_some());
        self.set_residence(id, Residence::Private);
    }

    /// Leaves a value absent.
    pub(crate) fn take_buffer(&mut self, id: ValueId) -> Option<B::Buffer> {
        if self.graph[id].residence() == Residence::Shared {
            self.changes.push(Change::Lost(id));
        }
        self.note_leaving(id);
        self.unlink(id);
        self.set_residence(id, Residence::Absent);
        self.slots[id].buffer.take().map(|buffer| *buffer)
    }

    fn note_leaving(&mut self, id: ValueId) {
        if self.graph[id].residence() == Residence::Private {
            self.turnover.freed += self.graph[id].bytes();
        }
    }

    /// Hands the storage of `old` to a new root, and leaves `old` absent.
    pub(crate) fn new_version(&mut self, old: ValueId) -> ValueId {
        let Slot { key, maker, is_saved, .. } = self.slots[old];
        self.set_saved(old, false);
        self.slots[old].is_uninitialized = false;
        let (turnover, buffer) = (self.turnover, self.take_buffer(old));
        let new = self.add(self.graph[old].bytes(), maker, Origin::Made, buffer, key);
        self.turnover = turnover;
        self.set_saved(new, is_saved);
        new
    }

    /// From now on, the root `id` is `copy`.
    pub(crate) fn replace_with_copy(&mut self, id: ValueId, copy: B::Buffer) {
        self.turnover.made += self.graph[id].bytes();
        self.unlink(id);
        self.edit(id, |store| {
            (store.slots[id].buffer, store.slots[id].origin) =
                (Some(Box::new(copy)), Origin::Copied);
            store.graph.set_unrecorded(id, false);
            store.graph.set_residence(id, Residence::Private);
        });
    }

    /// The storage no longer stands for this value.
    pub(crate) fn unlink(&mut self, id: ValueId) {
        if let Some(key) = self.slots[id].key.take() {
            self.links.remove(&key);
        }
        self.slots[id].original = None;
    }

    /// Returns the values that have lost a reader.
    pub(crate) fn make_root(&mut self, id: ValueId) -> ValueIds {
        self.changes.push(Change::Rooted(id, self.graph[id].residence()));
        self.slots[id].is_uninitialized = false;
        self.set_unrecorded(id, false);
        self.edit(id, |store| store.cut(id))
    }

    pub(crate) fn set_unrecorded(&mut self, id: ValueId, is_unrecorded: bool) {
        self.edit(id, |store| store.graph.set_unrecorded(id, is_unrecorded));
    }

    /// Forgets a value that no op reads. Returns the values that have lost a reader.
    pub(crate) fn remove(&mut self, id: ValueId) -> ValueIds {
        if self.graph[id].residence() == Residence::Shared && self.origin(id) == Origin::Made {
            self.changes.push(Change::Lost(id));
        }
        self.note_leaving(id);
        self.count(id, false);
        self.unlink(id);
        let inputs = self.cut(id);
        self.graph.remove_value(id);
        self.slots.remove(id);
        inputs
    }

    fn cut(&mut self, id: ValueId) -> ValueIds {
        let Some((op, removed)) = self.graph.cut(id) else { return ValueIds::new() };
        self.recipes[op.index()] = None;
        removed.operands().collect()
    }

    /// Unlinks a borrowed value if its storage was written while the tape was not looking.
    pub(crate) fn is_current(&mut self, backend: &mut B, id: ValueId) -> Done<bool, B> {
        let slot = &mut self.slots[id];
        if let (Origin::Borrowed, Some(buffer)) = (slot.origin, &slot.buffer)
            && std::mem::replace(&mut slot.epoch, self.epoch) != self.epoch
            && backend.changed(buffer)?.is_some()
        {
            self.unlink(id);
            return Ok(false);
        }
        Ok(true)
    }

    /// Writes may go unseen from now on. Returns the shared values, which are no longer polled.
    pub(crate) fn stop_polling(&mut self) -> Vec<ValueId> {
        self.epoch += 1;
        for id in std::mem::take(&mut self.linked_copies) {
            if self.graph.contains(id) {
                self.unlink(id);
            }
        }
        std::mem::take(&mut self.shared)
    }

    /// Goes on polling `shared`.
    pub(crate) fn resume_polling(&mut self, shared: impl Iterator<Item = ValueId>) {
        self.shared.extend(shared);
    }

    /// The shared values that nobody else holds any more. Unless it `is_full`, the time does not
    /// grow with the tape.
    pub(crate) fn poll(&mut self, backend: &mut B, is_full: bool) -> ValueIds {
        let first = if is_full { 0 } else { self.shared.len().saturating_sub(POLL_WINDOW) };
        self.polls_since_full = if is_full { 0 } else { self.polls_since_full + 1 };
        let (mut released, mut kept) = (ValueIds::new(), first);
        for index in first..self.shared.len() {
            let id = self.shared[index];
            match self.slots.get(id).and_then(|slot| slot.buffer.as_ref()) {
                Some(_) if self.graph[id].residence() != Residence::Shared => {}
                Some(buffer) if backend.is_private(buffer) => released.push(id),
                Some(_) => (self.shared[kept], kept) = (id, kept + 1),
                None => {}
            }
        }
        self.shared.truncate(kept);
        let is_due = self.polls_since_full * POLL_WINDOW > first;
        if first > 0 && (released.len() > MASS_RELEASE || is_due) {
            released.extend(self.poll(backend, true));
        }
        released
    }

    /// Applies a change to a value's residence, producer or handles, keeping the totals true.
    fn edit<T>(&mut self, id: ValueId, change: impl FnOnce(&mut Self) -> T) -> T {
        self.count(id, false);
        let result = change(self);
        self.count(id, true);
        result
    }

    fn count(&mut self, id: ValueId, adds: bool) {
        let (value, slot) = (&self.graph[id], &self.slots[id]);
        let apply = |total: &mut Bytes| {
            *total = if adds { *total + value.bytes() } else { total.above(value.bytes()) }
        };
        let is_lent = value.residence() == Residence::Shared || slot.is_approximated;
        if value.is_plannable() && !is_lent && slot.is_saved {
            apply(&mut self.plain_saved_bytes);
        }
        let kind = match value.residence() {
            _ if slot.origin == Origin::Borrowed || slot.is_offloaded => return,
            Residence::Absent => return,
            Residence::Shared => HolderKind::InUse,
            Residence::Private if value.is_plannable() => HolderKind::Saved,
            Residence::Private => HolderKind::Root,
        };
        self.holdings.total_mut(slot.maker, kind).map(apply);
    }
}
