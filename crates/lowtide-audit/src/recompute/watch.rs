//! Follows the values through each op: the histories of storages, and the open checkpoint runs.

use std::thread::{self, ThreadId};

use lowtide_ops::{Family, Role};

use super::histories::Histories;
use super::{Action, Event, History, Origin, Seen, Sketch, Stream};
use crate::kernel::{Arg, Call, Live, holds_blanks, mark_unwritten};
use crate::{Site, Tensor};

/// A run of a checkpointed function that has not ended.
struct Open {
    thread: ThreadId,
    is_replay: bool,
    stream: Stream,
}

/// What one audit has seen of the step's values.
#[derive(Default)]
pub struct Watch {
    histories: Histories,
    open: Vec<Open>,
    clock: u64,
}

impl Watch {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Opens a run on this thread, and returns its start, which identifies it.
    pub(super) fn begin(&mut self, entry: Site, is_replay: bool) -> u64 {
        let stream = Stream::new(self.tick(), entry);
        self.open.push(Open { thread: thread::current().id(), is_replay, stream });
        self.clock
    }

    pub(super) fn end(&mut self, start: u64) -> Option<Stream> {
        let index = self.open.iter().position(|open| open.stream.start == start)?;
        Some(self.open.remove(index).stream)
    }

    /// The runs that this thread's ops belong to, innermost first. A replay is part of no other.
    fn runs(&mut self) -> impl Iterator<Item = &mut Open> {
        let (thread, mut is_past_replay) = (thread::current().id(), false);
        let own = self.open.iter_mut().rev().filter(move |open| open.thread == thread);
        own.take_while(move |open| !std::mem::replace(&mut is_past_replay, open.is_replay))
    }

    /// Whether this thread is in a checkpointed function.
    pub fn is_recording(&mut self) -> bool {
        !self.open.is_empty() && self.runs().next().is_some()
    }

    /// Whether it is in the replay of one.
    pub fn is_replaying(&mut self) -> bool {
        self.runs().any(|open| open.is_replay)
    }

    /// The tensor as it is now. Its values are sketched if wanted, and if they mean anything.
    pub fn see<T: Tensor>(&mut self, tensor: &T, wants_values: bool) -> Result<Seen, T::Error> {
        let history = self.histories.of(tensor)?.clone();
        let is_defined = match history.origin {
            Origin::Scratch => false,
            Origin::Blank => history.write.is_some(),
            _ => true,
        };
        Ok(Seen {
            sketch: (wants_values && is_defined).then(|| tensor.read(Sketch::of)).transpose()?,
            history,
            spec: tensor.spec().clone(),
            needs_grad: tensor.needs_grad()?,
            is_parameter: tensor.is_parameter()?,
        })
    }

    /// Adds an event that has no op: to the run that began at `only`, or else to every open one.
    pub(super) fn note(
        &mut self,
        action: Action,
        site: Site,
        operands: Vec<Seen>,
        only: Option<u64>,
    ) {
        let event =
            Event { action, site, time: self.tick(), call: None, operands, results: Vec::new() };
        let runs = self.runs().filter(|open| only.is_none_or(|start| open.stream.start == start));
        runs.for_each(|open| open.stream.events.push(event.clone()));
    }

    /// A graph from `torch.compile` begins.
    pub fn enter_compiled(&mut self, site: Site) {
        self.note(Action::Compiled, site, Vec::new(), None);
    }

    /// An op's operands just before it runs, if some run wants to know.
    pub fn before<T: Tensor>(
        &mut self,
        call: &Call,
        operands: &[T],
    ) -> Result<Option<Vec<Seen>>, T::Error> {
        let Some(start) = self.runs().next().map(|open| open.stream.start) else { return Ok(None) };
        let reads = !matches!(call.rule.role, Role::Bookkeeping | Role::Blank);
        let see = |operand| {
            let is_outside = !self.histories.of(operand)?.is_born_since(start);
            self.see(operand, reads && is_outside)
        };
        operands.iter().map(see).collect::<Result<_, _>>().map(Some)
    }

    /// An operand that the op may compute with although some of it has never been written.
    pub fn blank_operand<T: Tensor>(
        &mut self,
        call: &Call,
        operands: &[T],
    ) -> Result<Option<(usize, Site)>, T::Error> {
        if call.rule.role != Role::Computes || call.rule.family == Family::Copy {
            return Ok(None);
        }
        let is_output = |index| {
            call.args
                .iter()
                .any(|(at, arg)| call.rule.overwrites[*at] && *arg == Arg::Tensor(index))
        };
        for (index, operand) in operands.iter().enumerate() {
            let history = self.histories.of(operand)?;
            if history.origin == Origin::Blank && !is_output(index) && operand.read(holds_blanks)? {
                return Ok(history.birth.clone().map(|(_, site)| (index, site)));
            }
        }
        Ok(None)
    }

    /// Records what an op did. `seen` is from [`Watch::before`]. If it raised, it has no outputs.
    pub fn after<T: Tensor>(
        &mut self,
        call: &Call,
        operands: &[T],
        site: &Site,
        seen: Option<Vec<Seen>>,
        outputs: &Live<T>,
    ) -> Result<(), T::Error> {
        let (time, action) = (self.tick(), action_of(call, operands)?);
        let mut is_trainable = false;
        for operand in operands {
            is_trainable |= operand.needs_grad()? || self.histories.of(operand)?.is_trainable;
        }
        let mut results = Vec::new();
        for (index, output) in outputs.iter().enumerate() {
            let Some(output) = output else { continue };
            let is_written = index >= outputs.len() - call.written.len();
            let origin = match action {
                _ if call.rule.role == Role::Blank => Origin::Blank,
                _ if call.is_scratch(index, outputs.len()) => Origin::Scratch,
                Action::CastWeight => Origin::WeightCast { in_region: seen.is_some() },
                _ => Origin::Computed,
            };
            let is_trainable = is_trainable && output.spec().dtype.rounds();
            if is_written && action != Action::View {
                let history = self.histories.of(output)?;
                history.write = Some((time, site.clone()));
                history.is_trainable |= is_trainable;
            } else if !output.aliases(operands) || action == Action::Import {
                let history = self.histories.of(output)?;
                (history.origin, history.birth) = (origin, Some((time, site.clone())));
                history.is_trainable = is_trainable && origin != Origin::Blank;
            }
            if origin == Origin::Blank {
                mark_unwritten(output)?;
            }
            if seen.is_some() {
                results.push(self.see(output, action != Action::View)?);
            }
        }
        if let Some(operands) = seen {
            let (site, call) = (site.clone(), Some(call.clone()));
            let event = Event { action, site, time, call, operands, results };
            self.runs().for_each(|open| open.stream.events.push(event.clone()));
        }
        Ok(())
    }

    /// The user has cut these tensors from the graph on purpose.
    pub fn detached<T: Tensor>(&mut self, tensors: &[T]) -> Result<(), T::Error> {
        for tensor in tensors {
            self.histories.of(tensor)?.is_trainable = false;
        }
        Ok(())
    }

    /// The history with this id, if its storage has not been forgotten.
    pub(super) fn history(&self, id: u64) -> Option<History> {
        self.histories.find(id)
    }

    pub(super) fn is_written_since<T: Tensor>(
        &mut self,
        tensor: &T,
        time: u64,
    ) -> Result<bool, T::Error> {
        Ok(self.histories.of(tensor)?.is_written_since(time))
    }
}

fn action_of<T: Tensor>(call: &Call, operands: &[T]) -> Result<Action, T::Error> {
    let is_to_half = matches!(call.arg("dtype"), Some(Arg::Dtype(dtype)) if dtype.is_half());
    Ok(match operands {
        _ if call.rule.imports() => Action::Import,
        _ if call.rule.role == Role::Bookkeeping => Action::View,
        [weight] if call.rule.casts() && is_to_half && weight.is_parameter()? => Action::CastWeight,
        _ => Action::Compute,
    })
}
