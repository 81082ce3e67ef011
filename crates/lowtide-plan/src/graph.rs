//! Values, the ops that make them, and which values are in memory.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use slab::Slab;
use smallvec::SmallVec;

/// Names a value. Ids of removed values are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(u32);

/// Names an op. Ids of removed ops are used again, so order ops by [`Op::position`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(u32);

impl ValueId {
    /// A small number, for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl OpId {
    /// A small number, for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Whether a value is in memory, and on whose account.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    /// Not in memory.
    Absent,
    /// Only we hold it, so letting go frees its bytes.
    Private,
    /// Somebody else holds it too, so it is free to read and useless to drop.
    Shared,
}

/// The contents of one buffer between two writes.
#[derive(Clone, Debug)]
pub struct Value {
    bytes: u64,
    producer: Option<OpId>,
    /// Each reader, with the index of this value among its inputs.
    readers: SmallVec<[(OpId, u32); 2]>,
    residence: Residence,
    locks: u32,
    is_candidate: bool,
}

impl Value {
    /// What the value counts against the limit.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The op that can make this value again. A value without one is a *root*.
    pub fn producer(&self) -> Option<OpId> {
        self.producer
    }

    /// The ops that need this value to run again.
    pub fn readers(&self) -> impl ExactSizeIterator<Item = OpId> + '_ {
        self.readers.iter().map(|&(op, _)| op)
    }

    /// Where the value is now.
    pub fn residence(&self) -> Residence {
        self.residence
    }

    /// Whether the value can be read without a replay.
    pub fn is_resident(&self) -> bool {
        self.residence != Residence::Absent
    }

    /// Whether work in progress still has to read the value.
    pub fn is_locked(&self) -> bool {
        self.locks > 0
    }

    /// Whether dropping the value would free memory and could be undone.
    pub fn is_droppable(&self) -> bool {
        self.residence == Residence::Private && self.producer.is_some()
    }
}

/// One value that an op reads.
#[derive(Clone, Copy, Debug)]
pub struct Input {
    /// The value read.
    pub value: ValueId,
    /// The op writes into this buffer, so a replay must use it up or copy it.
    pub overwritten: bool,
}

/// What [`Graph::add_op`] needs to know.
#[derive(Clone, Debug, Default)]
pub struct NewOp {
    /// Distinct values.
    pub inputs: SmallVec<[Input; 3]>,
    /// `None` stands for a result that nobody can ask for.
    pub outputs: SmallVec<[Option<ValueId>; 2]>,
    /// Run time, in any one unit.
    pub cost: u64,
    /// The most that a run allocates: new outputs and scratch.
    pub growth: u64,
}

/// An op that can run again.
#[derive(Clone, Debug)]
pub struct Op {
    /// See [`NewOp::inputs`].
    pub inputs: SmallVec<[Input; 3]>,
    /// See [`NewOp::outputs`].
    pub outputs: SmallVec<[Option<ValueId>; 2]>,
    /// See [`NewOp::cost`].
    pub cost: u64,
    /// See [`NewOp::growth`].
    pub growth: u64,
    /// The op's place in the order of first runs.
    pub position: u64,
    /// The summed cost of all earlier ops.
    pub(crate) clock: u64,
    /// Where this op stands in each input's reader list, to leave it in constant time.
    reader_slots: SmallVec<[u32; 3]>,
}

impl Op {
    /// The results that can still be asked for.
    pub fn results(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.outputs.iter().flatten().copied()
    }

    /// The values read.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.inputs.iter().map(|input| input.value)
    }
}

/// A directed acyclic graph of values and ops, which may grow and shrink.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    values: Slab<Value>,
    ops: Slab<Op>,
    /// The position and clock of the next op.
    next: (u64, u64),
    /// The position and clock at which the graph was last without ops.
    pub(crate) origin: (u64, u64),
    smallest_candidate: u64,
    /// Droppable, unlocked values, by their producers' positions.
    pub(crate) candidates: BTreeSet<(u64, ValueId)>,
    /// Candidates that the evictor has not seen yet; `None` when there were too many to list.
    pub(crate) arrivals: Option<Vec<ValueId>>,
    candidate_bytes: u64,
    private_bytes: u64,
}

impl Graph {
    /// Values below `bytes` are not worth evicting. Applies to values that change from now on.
    pub fn set_smallest_candidate(&mut self, bytes: u64) {
        self.smallest_candidate = bytes;
    }

    /// Adds a root. [`Graph::add_op`] can give it a producer.
    pub fn add_value(&mut self, bytes: u64, residence: Residence) -> ValueId {
        let readers = SmallVec::new();
        let value =
            Value { bytes, producer: None, readers, residence, locks: 0, is_candidate: false };
        ValueId(self.values.insert(value) as u32)
    }

    /// Adds an op after all others and makes it the producer of its outputs.
    pub fn add_op(&mut self, new: NewOp) -> OpId {
        if self.ops.is_empty() {
            self.origin = self.next;
        }
        let (position, clock) = self.next;
        self.next = (position + 1, clock + new.cost);
        let id = OpId(self.ops.vacant_key() as u32);
        let mut reader_slots = SmallVec::new();
        for (index, input) in new.inputs.iter().enumerate() {
            let readers = &mut self.values[input.value.index()].readers;
            reader_slots.push(readers.len() as u32);
            readers.push((id, index as u32));
        }
        let NewOp { inputs, outputs, cost, growth } = new;
        let results = outputs.clone();
        self.ops.insert(Op { inputs, outputs, cost, growth, position, clock, reader_slots });
        for value in results.into_iter().flatten() {
            self.change(value, |value| value.producer = Some(id));
        }
        id
    }

    /// Makes `op` dearer, for work that comes with running it.
    pub fn add_cost(&mut self, op: OpId, cost: u64) {
        self.ops[op.index()].cost += cost;
    }

    /// Makes `value` a root. If its producer has no other result, removes and returns that op.
    pub fn cut(&mut self, value: ValueId) -> Option<(OpId, Op)> {
        let id = self[value].producer?;
        self.change(value, |value| value.producer = None);
        let outputs = &mut self.ops[id.index()].outputs;
        outputs.iter_mut().filter(|slot| **slot == Some(value)).for_each(|slot| *slot = None);
        if outputs.iter().any(Option::is_some) {
            return None;
        }
        let op = self.ops.remove(id.index());
        for (input, &slot) in op.inputs.iter().zip(&op.reader_slots) {
            let readers = &mut self.values[input.value.index()].readers;
            readers.swap_remove(slot as usize);
            if let Some(&(moved, index)) = readers.get(slot as usize) {
                self.ops[moved.index()].reader_slots[index as usize] = slot;
            }
        }
        Some((id, op))
    }

    /// Removes a root that no op reads.
    pub fn remove_value(&mut self, value: ValueId) {
        let removed = self.values.remove(value.index());
        debug_assert!(removed.producer.is_none() && removed.readers.is_empty());
    }

    /// Notes that `value` came into memory, left it or changed hands.
    pub fn set_residence(&mut self, value: ValueId, residence: Residence) {
        self.change(value, |value| value.residence = residence);
    }

    /// Shields `value` from eviction until a matching [`Graph::unlock`].
    pub fn lock(&mut self, value: ValueId) {
        self.change(value, |value| value.locks += 1);
    }

    /// Undoes one [`Graph::lock`].
    pub fn unlock(&mut self, value: ValueId) {
        self.change(value, |value| value.locks -= 1);
    }

    /// The bytes of all droppable values.
    pub fn private_bytes(&self) -> u64 {
        self.private_bytes
    }

    /// The bytes that eviction could free right now.
    pub fn evictable_bytes(&self) -> u64 {
        self.candidate_bytes
    }

    /// The position that the next op will get.
    pub fn next_position(&self) -> u64 {
        self.next.0
    }

    /// The cost of the ops added since the graph last had none.
    pub fn recorded_cost(&self) -> u64 {
        self.next.1 - self.origin.1
    }

    /// The position of the op that makes `value`, if any.
    pub fn position_of(&self, value: ValueId) -> Option<u64> {
        self[value].producer.map(|op| self[op].position)
    }

    /// Whether `value` names a value now.
    pub fn contains(&self, value: ValueId) -> bool {
        self.values.contains(value.index())
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// All values.
    pub fn values(&self) -> impl ExactSizeIterator<Item = ValueId> + '_ {
        self.values.iter().map(|(index, _)| ValueId(index as u32))
    }

    /// All ops. They come in the order of first runs if none was ever removed.
    pub fn ops(&self) -> impl DoubleEndedIterator<Item = OpId> + ExactSizeIterator + '_ {
        self.ops.iter().map(|(index, _)| OpId(index as u32))
    }

    pub(crate) fn is_candidate(&self, value: ValueId) -> bool {
        self.values.get(value.index()).is_some_and(|value| value.is_candidate)
    }

    /// Applies `edit` and keeps the candidate set and the byte counts true.
    fn change(&mut self, id: ValueId, edit: impl FnOnce(&mut Value)) {
        let value = &mut self.values[id.index()];
        let (bytes, old_producer, was_candidate) =
            (value.bytes, value.producer, value.is_candidate);
        self.private_bytes -= if value.is_droppable() { bytes } else { 0 };
        edit(value);
        self.private_bytes += if value.is_droppable() { bytes } else { 0 };
        value.is_candidate =
            value.is_droppable() && value.locks == 0 && bytes >= self.smallest_candidate.max(1);
        if value.is_candidate == was_candidate {
            return;
        }
        let Some(producer) = old_producer.or(value.producer) else { return };
        let key = (self.ops[producer.index()].position, id);
        if was_candidate {
            self.candidates.remove(&key);
            self.candidate_bytes -= bytes;
        } else {
            self.candidates.insert(key);
            self.candidate_bytes += bytes;
            self.arrivals.take_if(|arrivals| arrivals.len() > self.candidates.len());
            if let Some(arrivals) = &mut self.arrivals {
                arrivals.push(id);
            }
        }
    }
}

impl Index<ValueId> for Graph {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }
}

impl Index<OpId> for Graph {
    type Output = Op;

    fn index(&self, id: OpId) -> &Op {
        &self.ops[id.index()]
    }
}

/// A side table with an entry for every value, which starts as `T::default()`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ValueMap<T> {
    entries: Vec<T>,
    blank: T,
}

impl<T> Index<ValueId> for ValueMap<T> {
    type Output = T;

    fn index(&self, id: ValueId) -> &T {
        self.entries.get(id.index()).unwrap_or(&self.blank)
    }
}

impl<T: Default> IndexMut<ValueId> for ValueMap<T> {
    fn index_mut(&mut self, id: ValueId) -> &mut T {
        if id.index() >= self.entries.len() {
            self.entries.resize_with(id.index() + 1, T::default);
        }
        &mut self.entries[id.index()]
    }
}
