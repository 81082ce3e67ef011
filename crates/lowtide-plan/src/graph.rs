//! Values, the ops that make them, and which values are in memory.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use lowtide_units::{Bytes, Nanos};
use slab::Slab;
use slotmap::{Key, SlotMap};
use smallvec::SmallVec;

slotmap::new_key_type! {
    /// Names a value. The id of a removed value never names another.
    pub struct ValueId;
}

/// Names an op. Ids of removed ops are used again, so order ops by [`Op::position`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(u32);

/// An op's place in the order of first runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(u64);

impl Position {
    /// Leaves room after each op for [`Graph::insert_op`].
    const STRIDE: u64 = 3;

    /// How many ops come between `earlier` and this one.
    pub fn since(self, earlier: Position) -> u64 {
        (self.0 - earlier.0) / Self::STRIDE
    }
}

impl ValueId {
    /// A small number, for side tables. No two values have it at once.
    pub fn index(self) -> usize {
        // The low half of a key is its slot, and slot 0 is never used.
        self.data().as_ffi() as u32 as usize - 1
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
    /// Somebody else holds it too, so it is free to read and useless to free.
    Shared,
}

/// The contents of one buffer between two writes.
#[derive(Clone, Debug)]
pub struct Value {
    bytes: Bytes,
    producer: Option<OpId>,
    /// Each reader, with the index of this value among its inputs.
    readers: SmallVec<[(OpId, u32); 2]>,
    residence: Residence,
    locks: u32,
    is_candidate: bool,
    is_unrecorded: bool,
}

impl Value {
    /// What the value counts against the limit.
    pub fn bytes(&self) -> Bytes {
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

    /// Whether it is a root only because its op was not recorded.
    pub fn is_unrecorded(&self) -> bool {
        self.is_unrecorded
    }

    /// Whether a plan would be free to make it again.
    pub fn is_plannable(&self) -> bool {
        self.producer.is_some() || self.is_unrecorded
    }

    /// Whether freeing the value would save memory and could be undone.
    pub fn is_freeable(&self) -> bool {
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
    /// Its run time.
    pub cost: Nanos,
    /// The most that a run allocates: new outputs and workspace.
    pub growth: Bytes,
}

impl NewOp {
    /// An op that makes one form of a value from another.
    pub fn converting(from: ValueId, to: ValueId, cost: Nanos, growth: Bytes) -> NewOp {
        let inputs = [Input { value: from, overwritten: false }].into_iter().collect();
        NewOp { inputs, outputs: [Some(to)].into_iter().collect(), cost, growth }
    }
}

/// An op that can run again.
#[derive(Clone, Debug)]
pub struct Op {
    /// See [`NewOp::inputs`].
    pub inputs: SmallVec<[Input; 3]>,
    /// See [`NewOp::outputs`].
    pub outputs: SmallVec<[Option<ValueId>; 2]>,
    /// See [`NewOp::cost`].
    pub cost: Nanos,
    /// See [`NewOp::growth`].
    pub growth: Bytes,
    /// When it first ran.
    pub position: Position,
    /// The summed cost of all earlier ops.
    pub(crate) clock: Nanos,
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
    values: SlotMap<ValueId, Value>,
    ops: Slab<Op>,
    /// The position and clock of the next op.
    next: (Position, Nanos),
    /// The position and clock at which the graph was last without ops.
    pub(crate) origin: (Position, Nanos),
    smallest_candidate: Bytes,
    /// Freeable, unlocked values, by their producers' positions.
    pub(crate) candidates: BTreeSet<(Position, ValueId)>,
    /// Candidates that the evictor has not seen yet; `None` when there were too many to list.
    pub(crate) arrivals: Option<Vec<ValueId>>,
    candidate_bytes: Bytes,
    private_bytes: Bytes,
    unrecorded_bytes: Bytes,
}

impl Graph {
    /// For shielding values from eviction.
    pub fn locks(&mut self) -> Locks<'_> {
        Locks(self)
    }

    /// Adds a root. [`Graph::add_op`] can give it a producer.
    pub fn add_value(&mut self, bytes: Bytes, residence: Residence) -> ValueId {
        let readers = SmallVec::new();
        let value = Value {
            bytes,
            producer: None,
            readers,
            residence,
            locks: 0,
            is_candidate: false,
            is_unrecorded: false,
        };
        self.values.insert(value)
    }

    /// Adds an op after all others and makes it the producer of its outputs.
    pub fn add_op(&mut self, new: NewOp) -> OpId {
        if self.ops.is_empty() {
            self.origin = self.next;
        }
        let (position, clock) = self.next;
        self.next = (Position(position.0 + Position::STRIDE), clock + new.cost);
        self.place_op(new, position, clock)
    }

    /// Adds an op as if it had run just after `earlier`. Two in a row fit before the next op.
    pub fn insert_op(&mut self, new: NewOp, earlier: OpId) -> OpId {
        self.place_op(new, Position(self[earlier].position.0 + 1), self[earlier].clock)
    }

    fn place_op(&mut self, new: NewOp, position: Position, clock: Nanos) -> OpId {
        let id = OpId(self.ops.vacant_key() as u32);
        let (outputs, cost, growth) = (new.outputs.clone(), new.cost, new.growth);
        let (inputs, reader_slots) = Default::default();
        self.ops.insert(Op { inputs, outputs, cost, growth, position, clock, reader_slots });
        new.inputs.into_iter().for_each(|input| self.add_input(id, input));
        for value in new.outputs.into_iter().flatten() {
            self.change(value, |value| value.producer = Some(id));
        }
        id
    }

    /// Has an op read one more value.
    pub fn add_input(&mut self, id: OpId, input: Input) {
        let (op, readers) = (&mut self.ops[id.index()], &mut self.values[input.value].readers);
        op.reader_slots.push(readers.len() as u32);
        readers.push((id, op.inputs.len() as u32));
        op.inputs.push(input);
    }

    /// The ops that read `old` read `new` instead, which has no reader yet.
    pub fn move_readers(&mut self, old: ValueId, new: ValueId) {
        self.values[new].readers = std::mem::take(&mut self.values[old].readers);
        for &(op, index) in &self.values[new].readers {
            self.ops[op.index()].inputs[index as usize].value = new;
        }
    }

    /// Makes `op` dearer, for work that comes with running it.
    pub fn add_cost(&mut self, op: OpId, cost: Nanos) {
        self.ops[op.index()].cost += cost;
    }

    /// Lowers each op's cost to that of its twin in `other`, another measurement of the same ops.
    pub fn lower_costs(&mut self, other: &Graph) {
        for ((_, op), (_, twin)) in self.ops.iter_mut().zip(&other.ops) {
            op.cost = op.cost.min(twin.cost);
        }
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
            let readers = &mut self.values[input.value].readers;
            readers.swap_remove(slot as usize);
            if let Some(&(moved, index)) = readers.get(slot as usize) {
                self.ops[moved.index()].reader_slots[index as usize] = slot;
            }
        }
        Some((id, op))
    }

    /// Removes a root that no op reads.
    pub fn remove_value(&mut self, value: ValueId) {
        self.set_unrecorded(value, false);
        let removed = self.values.remove(value);
        debug_assert!(removed.is_some_and(|it| it.producer.is_none() && it.readers.is_empty()));
    }

    /// Notes that `value` came into memory, left it or changed hands.
    pub fn set_residence(&mut self, value: ValueId, residence: Residence) {
        self.change(value, |value| value.residence = residence);
    }

    /// See [`Value::is_unrecorded`].
    pub fn set_unrecorded(&mut self, value: ValueId, is_unrecorded: bool) {
        self.change(value, |value| value.is_unrecorded = is_unrecorded);
    }

    /// The bytes of all private values that are [plannable](Value::is_plannable).
    pub fn private_bytes(&self) -> Bytes {
        self.private_bytes
    }

    /// The part of those that cannot be freed, since it is unrecorded.
    pub fn unrecorded_bytes(&self) -> Bytes {
        self.unrecorded_bytes
    }

    /// The bytes that eviction could free right now.
    pub fn evictable_bytes(&self) -> Bytes {
        self.candidate_bytes
    }

    /// The position that the next op will get.
    pub fn next_position(&self) -> Position {
        self.next.0
    }

    /// The cost of the ops added since the graph last had none.
    pub fn recorded_cost(&self) -> Nanos {
        self.next.1 - self.origin.1
    }

    /// The position of the op that makes `value`, if any.
    pub fn position_of(&self, value: ValueId) -> Option<Position> {
        self[value].producer.map(|op| self[op].position)
    }

    /// Whether `value` names a value now.
    pub fn contains(&self, value: ValueId) -> bool {
        self.values.contains_key(value)
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// All values.
    pub fn values(&self) -> impl ExactSizeIterator<Item = ValueId> + '_ {
        self.values.keys()
    }

    /// All ops. They come in the order of first runs if none was ever removed.
    pub fn ops(&self) -> impl DoubleEndedIterator<Item = OpId> + ExactSizeIterator + '_ {
        self.ops.iter().map(|(index, _)| OpId(index as u32))
    }

    pub(crate) fn is_candidate(&self, value: ValueId) -> bool {
        self.values.get(value).is_some_and(|value| value.is_candidate)
    }

    /// Applies `edit` and keeps the candidate set and the byte counts true.
    fn change(&mut self, id: ValueId, edit: impl FnOnce(&mut Value)) {
        let value = &mut self.values[id];
        let (bytes, old_producer, was_candidate) =
            (value.bytes, value.producer, value.is_candidate);
        let shares = |value: &Value| {
            let is_private = value.residence == Residence::Private;
            [value.is_plannable(), value.is_unrecorded]
                .map(|it| bytes * u64::from(it && is_private))
        };
        let before = shares(value);
        edit(value);
        let after = shares(value);
        self.private_bytes = self.private_bytes + after[0] - before[0];
        self.unrecorded_bytes = self.unrecorded_bytes + after[1] - before[1];
        value.is_candidate = value.is_freeable()
            && value.locks == 0
            && bytes >= self.smallest_candidate.max(Bytes(1));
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

/// All that those who evict may change in a graph.
pub struct Locks<'a>(pub(crate) &'a mut Graph);

impl Locks<'_> {
    /// Shields `value` from eviction until a matching [`Locks::unlock`].
    pub fn lock(self, value: ValueId) {
        self.0.change(value, |value| value.locks += 1);
    }

    /// Undoes one [`Locks::lock`].
    pub fn unlock(self, value: ValueId) {
        self.0.change(value, |value| value.locks -= 1);
    }

    /// Values below `bytes` are not worth evicting. Applies to values that change from now on.
    pub fn set_smallest_candidate(self, bytes: Bytes) {
        self.0.smallest_candidate = bytes;
    }
}

impl Index<ValueId> for Graph {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id]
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
