//! What one run of a checkpointed function did. Times are ticks of the audit's op counter.

use super::Sketch;
use crate::kernel::Call;
use crate::{Dtype, Site, Spec};

/// How a storage came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Before the audit, or behind its back.
    Unknown,
    /// As an op's result.
    Computed,
    /// From `empty`, and some of it may still be unwritten.
    Blank,
    /// As an output with no defined value, such as a workspace.
    Scratch,
    /// As a weight in lower precision, which autocast keeps for the rest of its block.
    WeightCast {
        /// A checkpointed function made it.
        in_region: bool,
    },
}

/// A storage's past.
#[derive(Clone, Debug)]
pub struct History {
    /// No other storage of this audit has it.
    pub id: u64,
    /// How it came to be.
    pub origin: Origin,
    /// When and where, unless that is unknown.
    pub birth: Option<(u64, Site)>,
    /// The latest write to it in place.
    pub write: Option<(u64, Site)>,
    /// It was computed from tensors that need gradients, and has not been detached.
    pub is_trainable: bool,
}

impl History {
    /// Whether it was made at `time` or later.
    pub fn is_born_since(&self, time: u64) -> bool {
        self.birth.as_ref().is_some_and(|(born, _)| *born >= time)
    }

    /// Whether it was written in place at `time` or later.
    pub fn is_written_since(&self, time: u64) -> bool {
        self.write.as_ref().is_some_and(|(written, _)| *written >= time)
    }
}

/// A tensor at one moment.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Seen {
    pub history: History,
    pub spec: Spec,
    pub needs_grad: bool,
    pub is_parameter: bool,
    /// `None` where the values mean nothing, or follow from an earlier event's.
    pub sketch: Option<Sketch>,
}

impl Seen {
    /// The relative difference of the values; infinite for other shapes or dtypes.
    pub(super) fn distance(&self, other: &Seen) -> f64 {
        if (&self.spec.sizes, self.spec.dtype) != (&other.spec.sizes, other.spec.dtype) {
            return f64::INFINITY;
        }
        self.sketch.zip(other.sketch).map_or(0.0, |(own, other)| own.distance(other))
    }
}

/// The kinds of event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// An op computed something.
    Compute,
    /// An op made a view.
    View,
    /// Data came in from NumPy or from Python numbers.
    Import,
    /// Autocast cast a weight.
    CastWeight,
    /// Autograd saved the operand for backward, or a reentrant region returned it.
    Deliver,
    /// A graph from `torch.compile` began.
    Compiled,
}

/// One thing that a run did.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Event {
    pub action: Action,
    pub site: Site,
    pub time: u64,
    pub call: Option<Call>,
    pub operands: Vec<Seen>,
    /// What it returned or wrote to. Empty if it raised.
    pub results: Vec<Seen>,
}

impl Event {
    /// The operands that it wrote to, as they were before.
    pub(super) fn targets(&self) -> impl Iterator<Item = &Seen> {
        let written = self.call.iter().flat_map(|call| &call.written);
        written.filter_map(|&operand| self.operands.get(operand))
    }

    /// What it made or, if it only hands a tensor on, that tensor.
    pub(super) fn products(&self) -> &[Seen] {
        if self.action == Action::Deliver { &self.operands } else { &self.results }
    }
}

/// One run.
#[derive(Clone, Debug)]
pub struct Stream {
    /// When it began.
    pub start: u64,
    /// The user's line then. Ops that have no line of their own inside the run report this one.
    pub entry: Site,
    /// In order.
    pub events: Vec<Event>,
    /// Python's or NumPy's global generator advanced during it.
    pub draws_on_host: bool,
    /// It is a selective checkpoint's first run, some of whose results the replay is handed.
    pub is_selective: bool,
}

impl Stream {
    /// A run that has just begun.
    pub fn new(start: u64, entry: Site) -> Stream {
        Stream { start, entry, events: Vec::new(), draws_on_host: false, is_selective: false }
    }

    pub(super) fn is_outside(&self, tensor: &Seen) -> bool {
        !tensor.history.is_born_since(self.start)
    }

    /// Whether one of this run's ops made the tensor's storage.
    pub(super) fn made(&self, tensor: &Seen) -> bool {
        let end = self.events.last().map_or(0, |event| event.time + 1);
        tensor.history.is_born_since(self.start) && !tensor.history.is_born_since(end)
    }

    /// The first event that wrote in place to the tensor's storage.
    pub(super) fn writer_of(&self, tensor: &Seen) -> Option<&Event> {
        let is_it = |target: &Seen| target.history.id == tensor.history.id;
        self.events.iter().find(|event| event.targets().any(is_it))
    }

    pub(super) fn at(&self, time: u64) -> Option<&Event> {
        self.events.iter().find(|event| event.time == time)
    }

    pub(super) fn deliveries(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(|event| event.action == Action::Deliver)
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = (&Event, &Seen)> {
        self.events.iter().flat_map(|event| event.operands.iter().map(move |it| (event, it)))
    }

    /// The op that `event` stands for: itself, or for a save the op on whose behalf it was made.
    pub(super) fn op_at<'a>(&'a self, event: &'a Event) -> &'a Event {
        let is_op = |it: &&Event| matches!(it.action, Action::Compute | Action::Import);
        let on_line = |it: &&Event| it.site.location == event.site.location;
        let later = self.events.iter().filter(is_op).find(|it| it.time >= event.time);
        let earlier = || self.events.iter().filter(is_op).rfind(|it| it.time < event.time);
        later.filter(on_line).or_else(|| earlier().filter(on_line)).unwrap_or(event)
    }

    /// The largest relative difference that other kernels or another order of sums could make.
    pub(super) fn rounding(&self) -> f64 {
        let results = self.events.iter().flat_map(|event| &event.results);
        let precision = results.map(|it| it.spec.dtype).fold(Dtype::F32, Dtype::coarser);
        if precision.is_half() { 0.1 } else { 1e-3 }
    }
}
