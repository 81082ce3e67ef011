//! The life of a value: made, let go by its user, dropped, and finally forgotten.
//!
//! The tape holds a reference to every storage that a recorded op makes, and *polls* them to see
//! when it has become the sole owner. Dropping only ever releases that one reference.

use lowtide_plan::{Residence, ValueId};
use lowtide_report::HolderKind;
use smallvec::SmallVec;

use crate::backend::{Backend, DeviceTag, Done, StorageKey};
use crate::region::Span;
use crate::rounding::RoundedCopy;
use crate::saved::HandleId;
use crate::tape::Tape;
use crate::units::Unit;

/// Each poll looks at this many of the newest shared values, and now and then at all of them.
const POLL_WINDOW: usize = 512;
/// So many going at once suggests that a long list was deleted.
const MASS_RELEASE: usize = 8;

/// Where a value's storage came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Origin {
    /// An op that the tape saw.
    #[default]
    Made,
    /// Somewhere else; the tape refers to the original.
    Borrowed,
    /// Somewhere else; the tape has its own copy.
    Copied,
}

/// A value id that can tell when it has been given to another value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ValueRef {
    id: ValueId,
    serial: u64,
}

/// What the tape knows about a value beyond its place in the graph.
pub(crate) struct Entry<B: Backend> {
    /// 0 for a vacant entry.
    pub serial: u64,
    pub origin: Origin,
    pub buffer: Option<B::Buffer>,
    /// For a linked copy: keeps the original's key from being used again.
    pub original: Option<B::Buffer>,
    pub key: Option<StorageKey>,
    /// The tape's epoch when an outside value was last known to be current.
    pub epoch: u64,
    pub module: u32,
    pub unit: Unit,
    /// It comes from outside, and needs gradients.
    pub is_trained: bool,
    /// The bytes of records and of outside data that its history without gradients keeps alive.
    /// That has to be bounded: an evaluation loop's running total descends from every batch.
    pub trail: u64,
    /// Allocated, but not yet written by any op that the tape saw.
    pub blank: bool,
    /// The ops that made it leave at most two distinct elements.
    pub two_valued: bool,
    /// The bits from which it is made again. See `packing.rs`.
    pub packed: Option<ValueRef>,
    pub is_bits: bool,
    /// Its checksum stands for that of the mask that is packed into it.
    pub checks_mask: bool,
    /// The checksum of its bits stands for its own.
    pub is_checked_as_bits: bool,
    /// Its FP8 copy. See `rounding.rs`.
    pub rounded: Option<RoundedCopy<B>>,
    /// The value whose FP8 copy it is.
    pub rounds: Option<ValueRef>,
    /// Backward holds what was decoded from that copy.
    pub is_decoded: bool,
    /// See [`crate::Intent::casts_weight`].
    pub is_cast: bool,
    /// Handles that the backward in progress has not unpacked, in the order of packing.
    pub waiting: SmallVec<[(HandleId, u64); 2]>,
    pub served: SmallVec<[HandleId; 1]>,
    pub checksum: Option<B::Checksum>,
    /// Its checksum when a custom Function made it, while that Function may still write to it.
    pub as_made: Option<B::Checksum>,
    /// The resident copy comes from a replay.
    pub replayed: bool,
    /// The closed checkpoint region to which it is internal.
    pub region: Option<Span>,
    /// A checkpoint region or a compiled one reads it from outside.
    pub boundary: bool,
    /// The episode that made it, and its id in that episode's trace.
    pub traced: Option<(u64, ValueId)>,
}

impl<B: Backend> Default for Entry<B> {
    fn default() -> Self {
        Entry {
            serial: 0,
            origin: Origin::default(),
            buffer: None,
            original: None,
            key: None,
            epoch: 0,
            module: 0,
            unit: Unit::default(),
            is_trained: false,
            trail: 0,
            blank: false,
            two_valued: false,
            packed: None,
            is_bits: false,
            checks_mask: false,
            is_checked_as_bits: false,
            rounded: None,
            rounds: None,
            is_decoded: false,
            is_cast: false,
            waiting: SmallVec::new(),
            served: SmallVec::new(),
            checksum: None,
            as_made: None,
            replayed: false,
            region: None,
            boundary: false,
            traced: None,
        }
    }
}

impl<B: Backend> Entry<B> {
    /// Whether a replay of it has to match its checksum.
    pub fn is_checked(&self) -> bool {
        self.checks_mask || (self.is_saved() && !self.is_checked_as_bits)
    }

    pub fn is_saved(&self) -> bool {
        !self.waiting.is_empty() || !self.served.is_empty()
    }
}

impl<B: Backend> Tape<B> {
    /// Bytes on other devices than the budget's do not count.
    pub(crate) fn charge(&self, bytes: u64, device: DeviceTag) -> u64 {
        if self.block.as_ref().is_none_or(|block| block.device.tag == device) { bytes } else { 0 }
    }

    /// Adds a root, linked to `entry.key` if there is one.
    pub(crate) fn add_value(
        &mut self,
        bytes: u64,
        residence: Residence,
        entry: Entry<B>,
    ) -> ValueId {
        let id = self.graph.add_value(bytes, residence);
        self.next_serial += 1;
        self.links.extend(entry.key.map(|key| (key, id)));
        self.entries[id] =
            Entry { serial: self.next_serial, epoch: self.epoch, unit: self.unit(), ..entry };
        if residence == Residence::Shared && self.entries[id].origin == Origin::Made {
            self.shared.push(self.reference(id));
        }
        self.account(id, 1);
        id
    }

    pub(crate) fn reference(&self, id: ValueId) -> ValueRef {
        ValueRef { id, serial: self.entries[id].serial }
    }

    pub(crate) fn resolve(&self, value: ValueRef) -> Option<ValueId> {
        (self.entries[value.id].serial == value.serial).then_some(value.id)
    }

    pub(crate) fn is_root(&self, id: ValueId) -> bool {
        self.graph[id].producer().is_none()
    }

    /// Applies a change to a value's residence, producer or handles, keeping the totals true.
    pub(crate) fn edit<T>(&mut self, id: ValueId, change: impl FnOnce(&mut Self) -> T) -> T {
        self.account(id, -1);
        let result = change(self);
        self.account(id, 1);
        result
    }

    pub(crate) fn account(&mut self, id: ValueId, sign: i64) {
        let (value, entry) = (&self.graph[id], &self.entries[id]);
        let bytes = sign * value.bytes() as i64;
        let is_lent = value.residence() == Residence::Shared || entry.is_decoded;
        if value.producer().is_some() && !is_lent && entry.is_saved() {
            self.plain_saved_bytes = self.plain_saved_bytes.saturating_add_signed(bytes);
        }
        let kind = match value.residence() {
            _ if entry.origin == Origin::Borrowed => return,
            Residence::Absent => return,
            Residence::Shared => HolderKind::InUse,
            Residence::Private if value.is_droppable() => HolderKind::Saved,
            Residence::Private => HolderKind::Pinned,
        };
        self.holdings.adjust(entry.module, kind, bytes);
    }

    pub(crate) fn set_residence(&mut self, id: ValueId, residence: Residence) {
        self.edit(id, |tape| tape.graph.set_residence(id, residence));
    }

    /// The storage no longer stands for this value.
    pub(crate) fn unlink(&mut self, id: ValueId) {
        if let Some(key) = self.entries[id].key.take() {
            self.links.remove(&key);
        }
        self.entries[id].original = None;
    }

    /// Gives up the buffer of a value that can be made again.
    pub(crate) fn vacate(&mut self, id: ValueId) -> Option<B::Buffer> {
        if self.graph[id].residence() == Residence::Shared {
            self.trace_loss(id);
        }
        self.unlink(id);
        self.entries[id].as_made = None;
        self.set_residence(id, Residence::Absent);
        self.entries[id].buffer.take()
    }

    /// Frees a droppable value, with a checksum if backward may ask for it.
    pub(crate) fn drop_value(&mut self, id: ValueId) -> Done<(), B> {
        if self.entries[id].rounds.is_some() {
            self.discard_codes(id);
            return Ok(());
        }
        if self.entries[id].is_saved() && self.is_capturing(id)? {
            self.pin(id);
            return Ok(());
        }
        self.checksum_if_saved(id)?;
        if !self.is_root(id) {
            self.vacate(id);
        }
        if let Some(bits) = self.bits_of(id).filter(|&bits| self.is_free_to_drop(bits)) {
            self.review(self.reference(bits))?;
        }
        Ok(())
    }

    /// A checksum or a copy of `id` would become part of the user's graph instead of being taken.
    pub(crate) fn is_capturing(&mut self, id: ValueId) -> Done<bool, B> {
        let Some(buffer) = &self.entries[id].buffer else { return Ok(false) };
        Ok(self.backend.is_capturing(buffer)?)
    }

    pub(crate) fn checksum_if_saved(&mut self, id: ValueId) -> Done<(), B> {
        if self.entries[id].is_saved() {
            self.pack_bits(id)?;
        }
        let entry = &mut self.entries[id];
        if let (Some(buffer), None, true) = (&entry.buffer, &entry.checksum, entry.is_checked()) {
            entry.checksum = Some(self.backend.checksum(buffer)?);
        }
        Ok(())
    }

    /// Makes a resident value a root, and forgets the history that only it needed.
    pub(crate) fn pin(&mut self, id: ValueId) {
        self.trace_pin(id);
        self.entries[id].blank = false;
        for input in self.edit(id, |tape| tape.cut(id)) {
            self.reclaim(input);
        }
    }

    /// Returns the values that have lost a reader.
    fn cut(&mut self, id: ValueId) -> SmallVec<[ValueId; 3]> {
        let Some((op, removed)) = self.graph.cut(id) else { return SmallVec::new() };
        self.recipes.remove(&op);
        removed.operands().collect()
    }

    /// Forgets `id` if nothing can ask for it, and so on up its history.
    pub(crate) fn reclaim(&mut self, id: ValueId) {
        let mut stack = SmallVec::<[ValueId; 8]>::from_slice(&[id]);
        while let Some(id) = stack.pop() {
            if !self.graph.contains(id) {
                continue;
            }
            if let Some(codes) = self.codes_of(id).filter(|_| !self.entries[id].is_saved()) {
                self.entries[id].rounded = None;
                stack.extend([id, codes]);
                continue;
            }
            let (value, entry) = (&self.graph[id], &self.entries[id]);
            let is_live = value.residence() == Residence::Shared && entry.origin == Origin::Made;
            // In backward, no new op will read a live tensor. The loss would keep all its history.
            let may_be_read = self.backward.is_none() || !self.regions.is_empty();
            if (is_live && may_be_read)
                || entry.is_saved()
                || value.is_locked()
                || value.readers().len() > 0
            {
                continue;
            }
            if is_live {
                self.trace_loss(id);
            }
            self.account(id, -1);
            self.unlink(id);
            stack.extend(self.cut(id));
            self.graph.remove_value(id);
            self.entries[id] = Entry::default();
        }
    }

    /// Takes over the values that their users have let go, in time that does not grow with the tape.
    pub(crate) fn poll(&mut self) -> Done<(), B> {
        self.polls_since_full += 1;
        let first = self.shared.len().saturating_sub(POLL_WINDOW);
        let released = self.poll_from(first)?;
        if first > 0 && (released > MASS_RELEASE || self.polls_since_full * POLL_WINDOW > first) {
            self.poll_all()?;
        }
        Ok(())
    }

    pub(crate) fn poll_all(&mut self) -> Done<(), B> {
        self.polls_since_full = 0;
        self.poll_from(0).map(|_| ())
    }

    fn poll_from(&mut self, first: usize) -> Done<usize, B> {
        let mut released = SmallVec::<[ValueRef; 8]>::new();
        let mut kept = first;
        self.poll_decoded();
        for index in first..self.shared.len() {
            let value = self.shared[index];
            let Some(id) = self.resolve(value) else { continue };
            match &self.entries[id].buffer {
                _ if self.graph[id].residence() != Residence::Shared => {}
                Some(buffer) if self.backend.is_private(buffer) => released.push(value),
                _ => {
                    self.shared[kept] = value;
                    kept += 1;
                }
            }
        }
        self.shared.truncate(kept);
        for value in &mut released {
            let Some(mut id) = self.resolve(*value) else { continue };
            if self.entries[id].as_made.is_some()
                && (self.entries[id].is_saved() || self.graph[id].readers().len() > 0)
            {
                id = self.confirm(id)?;
                self.entries[id].as_made = None;
                *value = self.reference(id);
            }
            if self.entries[id].blank {
                self.pin(id);
            }
            self.trace_offer(id);
            self.set_residence(id, Residence::Private);
        }
        for &value in &released {
            self.resolve(value).map_or(Ok(()), |id| self.offer_rounding(id))?;
            self.review(value)?;
        }
        Ok(released.len())
    }

    /// Forgets or drops a value unless there is a reason to keep it.
    pub(crate) fn review(&mut self, value: ValueRef) -> Done<(), B> {
        if let Some(id) = self.resolve(value) {
            self.reclaim(id);
        }
        match self.resolve(value) {
            Some(id) if self.is_free_to_drop(id) && !self.keeps_when_idle(id) => {
                self.drop_value(id)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn is_free_to_drop(&self, id: ValueId) -> bool {
        self.graph[id].is_droppable() && !self.graph[id].is_locked()
    }

    /// Stops following live tensors that autograd has not saved. Later ops will see them as roots.
    pub(crate) fn forget_unsaved(&mut self) {
        for value in std::mem::take(&mut self.snapshots) {
            if let Some(id) = self.resolve(value) {
                self.unlink(id);
            }
        }
        // Newest first, so that each value has lost its readers before its own turn.
        for value in std::mem::take(&mut self.shared).into_iter().rev() {
            let Some(id) = self.resolve(value) else { continue };
            if self.graph[id].residence() != Residence::Shared {
                continue;
            }
            let entry = &self.entries[id];
            let must_stay = self.is_root(id) || entry.boundary;
            let is_read = self.graph[id].readers().len() > 0;
            if entry.is_saved() || self.graph[id].is_locked() || (must_stay && is_read) {
                self.shared.push(value);
            } else {
                self.vacate(id);
                self.reclaim(id);
            }
        }
        self.shared.reverse();
    }
}
