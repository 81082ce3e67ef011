//! Checkpoint regions: what is made and saved inside one is dropped, and its inputs are kept.

use lowtide_plan::ValueId;

use crate::backend::{Backend, Done};
use crate::saved::HandleId;
use crate::tape::Tape;
use crate::values::ValueRef;

/// A region that is still open.
pub(crate) struct Region {
    first_position: u64,
    first_handle: HandleId,
    /// The values that are internal to it, unless they have been claimed since.
    members: Vec<ValueRef>,
}

/// The handles packed in a closed region, as a half-open range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub first: HandleId,
    pub end: HandleId,
    /// The position of its first op.
    pub position: u64,
}

impl Span {
    pub fn contains(self, handle: HandleId) -> bool {
        (self.first..self.end).contains(&handle)
    }
}

impl<B: Backend> Tape<B> {
    /// Opens a region inside any that are open.
    pub fn begin_region(&mut self) -> Done<(), B> {
        if self.block.is_none() {
            self.leftover_cap = None;
            self.poll_all()?;
        }
        self.start_recording()?;
        self.trace_unplannable();
        let (first_position, first_handle) = (self.graph.next_position(), self.saved.next_id());
        self.regions.push(Region { first_position, first_handle, members: Vec::new() });
        Ok(())
    }

    /// Closes the innermost region and drops what it made.
    pub fn end_region(&mut self) -> Done<(), B> {
        let Some(region) = self.regions.pop() else { return Ok(()) };
        let span = Span {
            first: region.first_handle,
            end: self.saved.next_id(),
            position: region.first_position,
        };
        for &member in &region.members {
            if let Some(id) = self.resolve(member) {
                self.entries[id].region.get_or_insert(span);
            }
        }
        let dropped = self.close_step().and_then(|()| {
            for member in region.members {
                self.review(member)?;
                // Autocast's cache will let go unseen, and nobody writes to what it holds.
                let is_unwatched = self.block.is_none() && self.regions.is_empty();
                match self.resolve(member) {
                    Some(id)
                        if is_unwatched
                            && self.entries[id].is_cast
                            && self.entries[id].is_saved()
                            && !self.is_root(id) =>
                    {
                        self.drop_value(id)?
                    }
                    _ => {}
                }
            }
            self.open_step(None, false)
        });
        if self.regions.is_empty() && self.block.is_none() {
            self.stop_recording()?;
        }
        dropped
    }

    pub(crate) fn is_in_open_region(&self, id: ValueId) -> bool {
        let first = self.regions.first().map(|region| region.first_position);
        first.is_some_and(|first| self.graph.position_of(id) >= Some(first))
    }

    pub(crate) fn join_region(&mut self, id: ValueId) {
        let member = self.reference(id);
        if let Some(region) = self.regions.last_mut() {
            region.members.push(member);
        }
    }

    /// A value that is read or saved outside the region that made it belongs to the code around
    /// that region. One that is read from inside a later region is that region's input.
    pub(crate) fn claim(&mut self, id: ValueId, is_read: bool) {
        let Some(position) = self.graph.position_of(id) else { return };
        let is_input = self.regions.last().is_some_and(|region| position < region.first_position);
        self.entries[id].boundary |= is_input;
        if (is_input || !is_read) && self.entries[id].region.take().is_some() {
            let member = self.reference(id);
            let mut around = self.regions.iter_mut().rev();
            if let Some(region) = around.find(|region| region.first_position <= position) {
                region.members.push(member);
            }
        }
    }
}
