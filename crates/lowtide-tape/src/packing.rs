//! A third choice beside keeping and recomputing: storing a two-valued tensor as bits.
//!
//! A saved mask gets two more ops in the graph, `mask -> bits -> mask`. The bits are then a value
//! like any other, which the planner may keep or drop. Only their first copy is special: it is made
//! from the mask as that is let go.

use lowtide_plan::{Input, NewOp, Residence, ValueId};

use crate::backend::{Backend, Done};
use crate::tape::{Recipe, Tape};
use crate::values::Entry;

/// Below this size the two extra ops cost more than they can save.
const SMALLEST_MASK: u64 = 64 << 10;

/// How to store a buffer in fewer bytes, as bits or as FP8, and to get it back.
pub struct Codec<Call> {
    /// Takes the buffer and makes the small form. It makes no bits if there is a third value.
    pub pack: Call,
    /// Takes the small form and makes the buffer.
    pub unpack: Call,
    /// The size of the small form.
    pub bytes: u64,
    /// What either call takes, in nanoseconds.
    pub cost: u64,
    /// Both calls are lowtide's own code, and are sure to bring back every byte. Any other result
    /// of `unpack` needs a checksum, as a replayed op's does.
    pub is_proven: bool,
}

impl<B: Backend> Tape<B> {
    /// Gives a mask that is being saved the option of packing. Returns the value now in its place.
    pub(crate) fn offer_packing(&mut self, mask: ValueId) -> ValueId {
        let (entry, value) = (&self.entries[mask], &self.graph[mask]);
        let is_eligible = entry.two_valued
            && value.bytes() >= SMALLEST_MASK
            && value.residence() == Residence::Shared
            && !entry.is_saved()
            && !value.is_locked()
            && self.regions.is_empty()
            && self.backward.is_none()
            && self.block.is_some();
        let (Some(producer), Some(buffer), true) = (value.producer(), &entry.buffer, is_eligible)
        else {
            return mask;
        };
        let Some(codec) = self.backend.codec(buffer) else { return mask };
        let (site, bytes) = (self.recipes[&producer].site, value.bytes());
        let unpacked = self.supersede(mask, bytes);
        let checks_mask = codec.is_proven;
        let bits = Entry { module: site.module, is_bits: true, checks_mask, ..Entry::default() };
        let bits = self.add_value(codec.bytes, Residence::Absent, bits);
        for (call, value, result) in [(codec.pack, mask, bits), (codec.unpack, bits, unpacked)] {
            let op = NewOp {
                inputs: [Input { value, overwritten: false }].into_iter().collect(),
                outputs: [Some(result)].into_iter().collect(),
                cost: codec.cost,
                growth: self.graph[result].bytes(),
            };
            self.record(op, Recipe::new(call, site), false);
        }
        self.entries[unpacked].packed = Some(self.reference(bits));
        self.entries[unpacked].is_checked_as_bits = checks_mask;
        unpacked
    }

    pub(crate) fn bits_of(&self, id: ValueId) -> Option<ValueId> {
        self.entries[id].packed.and_then(|bits| self.resolve(bits))
    }

    /// Makes the first copy of the bits of `id`, which is private. If it turns out to hold a third
    /// value, it is pinned instead.
    pub(crate) fn pack_bits(&mut self, id: ValueId) -> Done<(), B> {
        let Some(bits) = self.bits_of(id) else { return Ok(()) };
        let entry = &self.entries[id];
        let (Some(op), Some(buffer)) = (self.graph[bits].producer(), &entry.buffer) else {
            return Ok(());
        };
        if entry.replayed || entry.checksum.is_some() || self.entries[bits].checksum.is_some() {
            return Ok(());
        }
        let block = self.block.as_ref();
        if block.is_none_or(|it| {
            it.ceiling.is_some_and(|limit| it.now + self.graph[bits].bytes() > limit)
        }) {
            // There is no room even for the bits, so the mask gets a checksum of its own.
            (self.entries[id].packed, self.entries[id].is_checked_as_bits) = (None, false);
            return Ok(());
        }
        match self.backend.run(&self.recipes[&op].call, &[buffer])?.pop() {
            Some(buffer) => {
                if self.entries[bits].checks_mask {
                    self.entries[bits].checksum = Some(self.backend.checksum(&buffer)?);
                }
                self.entries[bits].buffer = Some(buffer);
                self.set_residence(bits, Residence::Private);
                self.observe()?;
            }
            None => self.pin(id),
        }
        Ok(())
    }
}
