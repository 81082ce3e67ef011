//! Follows the values through each op: the histories of storages, and the open checkpoint runs.

use std::thread::{self, ThreadId};

use lowtide_audit::kernel::{Arg, BLANK_BYTE, holds_blanks};
use lowtide_audit::recompute::{Action, Event, Origin, Seen, Sketch, Stream};
use lowtide_audit::{Dtype, Site};
use lowtide_ops::{Family, Role};
use pyo3::prelude::*;

use super::held::Held;
use super::histories::Histories;
use super::parsed::Parsed;
use super::tools::use_tool;

/// A larger `empty` may be a reservation that is never touched, so it is not filled.
const LARGEST_FILL: usize = 256 << 20;

/// A run of a checkpointed function that has not ended.
struct Open {
    thread: ThreadId,
    is_replay: bool,
    stream: Stream,
}

/// Use it only where modes cannot see.
#[derive(Default)]
pub struct Watch {
    pub histories: Histories,
    open: Vec<Open>,
    clock: u64,
}

impl Watch {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Opens a run on this thread, and returns its start, which identifies it.
    pub fn begin(&mut self, entry: Site, is_replay: bool) -> u64 {
        let stream = Stream::new(self.tick(), entry);
        self.open.push(Open { thread: thread::current().id(), is_replay, stream });
        self.clock
    }

    pub fn end(&mut self, start: u64) -> Option<Stream> {
        let index = self.open.iter().position(|open| open.stream.start == start)?;
        Some(self.open.remove(index).stream)
    }

    /// The runs that this thread's ops belong to, innermost first. A replay is part of no other.
    fn runs(&mut self) -> impl Iterator<Item = &mut Open> {
        let (thread, mut is_past_replay) = (thread::current().id(), false);
        let own = self.open.iter_mut().rev().filter(move |open| open.thread == thread);
        own.take_while(move |open| !std::mem::replace(&mut is_past_replay, open.is_replay))
    }

    pub fn is_recording(&mut self) -> bool {
        !self.open.is_empty() && self.runs().next().is_some()
    }

    pub fn is_replaying(&mut self) -> bool {
        self.runs().any(|open| open.is_replay)
    }

    /// The tensor as it is now. Its values are sketched if `wants_values` and if they mean anything.
    pub fn see(&mut self, tensor: &Held<'_>, wants_values: bool) -> PyResult<Seen> {
        let history = self.histories.of(&tensor.storage)?.clone();
        let is_defined = match history.origin {
            Origin::Scratch => false,
            Origin::Blank => history.write.is_some(),
            _ => true,
        };
        Ok(Seen {
            sketch: (wants_values && is_defined).then(|| tensor.read(Sketch::of)).transpose()?,
            history,
            spec: tensor.spec.clone(),
            needs_grad: tensor.needs_grad()?,
            is_parameter: tensor.is_parameter()?,
        })
    }

    /// Adds an event that has no op: to the run that began at `only`, or else to every open one.
    pub fn note(&mut self, action: Action, site: Site, operands: Vec<Seen>, only: Option<u64>) {
        let event =
            Event { action, site, time: self.tick(), call: None, operands, results: Vec::new() };
        let runs = self.runs().filter(|open| only.is_none_or(|start| open.stream.start == start));
        runs.for_each(|open| open.stream.events.push(event.clone()));
    }

    /// An op's operands just before it runs, if some run wants to know.
    pub fn before(&mut self, parsed: &Parsed<'_>) -> PyResult<Option<Vec<Seen>>> {
        let Some(start) = self.runs().next().map(|open| open.stream.start) else { return Ok(None) };
        let reads = !matches!(parsed.call.rule.role, Role::Bookkeeping | Role::Blank);
        let see = |operand: &Held<'_>| {
            let is_outside = !self.histories.of(&operand.storage)?.is_born_since(start);
            self.see(operand, reads && is_outside)
        };
        parsed.operands.iter().map(see).collect::<PyResult<_>>().map(Some)
    }

    /// An operand that the op may compute with although some of it has never been written.
    pub fn blank_operand(&mut self, parsed: &Parsed<'_>) -> PyResult<Option<(usize, Site)>> {
        let overwrites = &parsed.op.operator.rule.overwrites;
        let is_output = |index| {
            parsed.call.args.iter().any(|(at, arg)| overwrites[*at] && *arg == Arg::Tensor(index))
        };
        for (index, operand) in parsed.operands.iter().enumerate() {
            let history = self.histories.of(&operand.storage)?;
            if history.origin == Origin::Blank
                && parsed.call.rule.family != Family::Copy
                && !is_output(index)
                && operand.read(holds_blanks)?
            {
                return Ok(history.birth.clone().map(|(_, site)| (index, site)));
            }
        }
        Ok(None)
    }

    /// Records what an op did. `result` is `None` if it raised.
    pub fn after<'py>(
        &mut self,
        parsed: &Parsed<'py>,
        site: &Site,
        operands: Option<Vec<Seen>>,
        result: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        let (time, action) = (self.tick(), action_of(parsed)?);
        let mut is_trainable = false;
        for operand in &parsed.operands {
            is_trainable |=
                operand.needs_grad()? || self.histories.of(&operand.storage)?.is_trainable;
        }
        let outputs = result.map(|it| parsed.outputs(it, &parsed.operands)).transpose()?;
        let outputs = outputs.flatten().unwrap_or_default();
        let mut results = Vec::new();
        for (index, output) in outputs.iter().enumerate() {
            let Some(output) = output else { continue };
            let is_written = index >= outputs.len() - parsed.call.written.len();
            let is_alias =
                parsed.operands.iter().any(|operand| operand.storage.is(&output.storage));
            let origin = match action {
                _ if parsed.call.rule.role == Role::Blank => Origin::Blank,
                _ if parsed.is_scratch(index, outputs.len()) => Origin::Scratch,
                Action::CastWeight => Origin::WeightCast { in_region: operands.is_some() },
                _ => Origin::Computed,
            };
            let is_trainable = is_trainable && output.spec.dtype.rounds();
            if is_written && action != Action::View {
                let history = self.histories.of(&output.storage)?;
                history.write = Some((time, site.clone()));
                history.is_trainable |= is_trainable;
            } else if !is_alias || action == Action::Import {
                let history = self.histories.born(&output.storage, origin, (time, site.clone()))?;
                history.is_trainable = is_trainable && origin != Origin::Blank;
            }
            if origin == Origin::Blank {
                mark_unwritten(output)?;
            }
            if operands.is_some() {
                results.push(self.see(output, action != Action::View)?);
            }
        }
        if let Some(operands) = operands {
            let (site, call) = (site.clone(), Some(parsed.call.clone()));
            let event = Event { action, site, time, call, operands, results };
            self.runs().for_each(|open| open.stream.events.push(event.clone()));
        }
        Ok(())
    }

    /// The user has cut a tensor from the graph on purpose.
    pub fn detached(&mut self, parsed: &Parsed<'_>) -> PyResult<()> {
        for operand in &parsed.operands {
            self.histories.of(&operand.storage)?.is_trainable = false;
        }
        Ok(())
    }
}

fn action_of(parsed: &Parsed<'_>) -> PyResult<Action> {
    let rule = &parsed.call.rule;
    let is_to_half = matches!(parsed.call.arg("dtype"), Some(Arg::Dtype(dtype)) if dtype.is_half());
    Ok(match (rule.op.as_str(), &parsed.operands[..]) {
        _ if rule.imports() => Action::Import,
        _ if rule.role == Role::Bookkeeping => Action::View,
        ("aten._to_copy.default", [weight]) if is_to_half && weight.is_parameter()? => {
            Action::CastWeight
        }
        _ => Action::Compute,
    })
}

fn mark_unwritten(tensor: &Held<'_>) -> PyResult<()> {
    let (dtype, bytes) = (tensor.spec.dtype, tensor.spec.span_bytes());
    if dtype.rounds() && dtype != Dtype::F16 && (1..=LARGEST_FILL).contains(&bytes) {
        use_tool(tensor.tensor.py(), |it| &it.fill, (&tensor.storage, BLANK_BYTE))?;
    }
    Ok(())
}
