//! Checkpoint regions: what is made and saved inside one is freed, and its inputs are worth keeping.

use lowtide_plan::{Graph, Position, ValueId};
use lowtide_tape::HandleId;
use slotmap::SecondaryMap;

/// The handles packed in a region, as a half-open range, and the position of its first op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub first: HandleId,
    pub end: HandleId,
    pub position: Position,
}

impl Span {
    pub fn contains(self, handle: HandleId) -> bool {
        (self.first..self.end).contains(&handle)
    }
}

#[derive(Default)]
pub(crate) struct Regions {
    /// Outermost first, each with the values that are internal to it unless claimed since.
    open: Vec<(Span, Vec<ValueId>)>,
    /// The closed region to which each value is internal.
    spans: SecondaryMap<ValueId, Span>,
    /// The values that a checkpoint region or a compiled one reads from outside.
    inputs: SecondaryMap<ValueId, ()>,
}

impl Regions {
    pub fn depth(&self) -> usize {
        self.open.len()
    }

    pub fn begin(&mut self, first: HandleId, position: Position) {
        self.open.push((Span { first, end: first, position }, Vec::new()));
    }

    /// Closes the innermost region, and returns what it made.
    pub fn end(&mut self, graph: &Graph, end: HandleId) -> Option<Vec<ValueId>> {
        let (span, mut members) = self.open.pop()?;
        members.retain(|&id| graph.contains(id));
        for entry in members.iter() {
            self.spans.entry(*entry).map(|it| it.or_insert(Span { end, ..span }));
        }
        Some(members)
    }

    /// A recorded op has made `id`.
    pub fn add(&mut self, id: ValueId) {
        self.open.last_mut().into_iter().for_each(|(_, members)| members.push(id));
    }

    pub fn add_input(&mut self, id: ValueId) {
        self.inputs.insert(id, ());
    }

    /// A value that is read or saved outside the region that made it belongs to the code around
    /// that region. One that is read from inside a later region is that region's input.
    pub fn claim(&mut self, graph: &Graph, id: ValueId, is_read: bool) {
        let Some(position) = graph.position_of(id) else { return };
        let is_input = self.open.last().is_some_and(|(span, _)| position < span.position);
        if is_input {
            self.add_input(id);
        }
        if (is_input || !is_read) && self.spans.remove(id).is_some() {
            let around = self.open.iter_mut().rfind(|(span, _)| span.position <= position);
            around.into_iter().for_each(|(_, members)| members.push(id));
        }
    }

    pub fn is_input(&self, id: ValueId) -> bool {
        self.inputs.contains_key(id)
    }

    pub fn span_of(&self, id: ValueId) -> Option<Span> {
        self.spans.get(id).copied()
    }

    /// Whether `id` is internal to a region, open or closed.
    pub fn is_internal(&self, graph: &Graph, id: ValueId) -> bool {
        let first = self.open.first().map(|(span, _)| span.position);
        self.span_of(id).is_some() || (first.is_some() && graph.position_of(id) >= first)
    }
}
