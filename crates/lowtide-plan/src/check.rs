//! Judges a plan by acting it out. Deliberately naive, and shares no logic with the planner.

use std::collections::{BTreeMap, BTreeSet};

use lowtide_units::{Bytes, Nanos};

use crate::graph::{OpId, ValueId};
use crate::plan::{Action, Plan};
use crate::problem::{Event, Form, Problem, Storable};

/// What a valid plan achieves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The most bytes in use at once on the device.
    pub peak: Bytes,
    /// The most that it stores in the host's memory at once.
    pub host_peak: Bytes,
    /// When the last kernel or transfer ends.
    pub elapsed: Nanos,
    /// How much of that the plan adds to the events' own work.
    pub delay: Nanos,
}

/// Why a plan cannot be carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Violation {
    #[error("event {event} allows no replay")]
    ReplayForbidden { event: usize },
    #[error("at event {event}, op {} is out of order or has not had its first run", .op.index())]
    OutOfOrder { event: usize, op: OpId },
    #[error("at event {event}, value {} is not there as {form:?}", .value.index())]
    Absent { event: usize, value: ValueId, form: Form },
    #[error("at event {event}, value {} cannot be stored as {form:?}", .value.index())]
    NotStorable { event: usize, value: ValueId, form: Form },
    #[error("at event {event}, value {} is freed while it is held", .value.index())]
    Held { event: usize, value: ValueId },
    #[error("the peak of {peak:#} is above the limit of {limit:#}")]
    OverLimit { peak: Bytes, limit: Bytes },
}

/// Proves that every op and event finds what it reads, and measures the peaks and the time.
pub fn check(problem: &Problem, plan: &Plan) -> Result<Outcome, Violation> {
    let graph = &problem.graph;
    let made: BTreeSet<_> = problem.events.iter().flat_map(|it| &it.makes).copied().collect();
    let outside: Vec<_> = graph.values().filter(|value| !made.contains(value)).collect();
    let held = Instance { is_held: true, ..Instance::default() };
    let mut state = State {
        problem,
        storables: problem.storables.iter().rev().map(|it| ((it.value, it.form), it)).collect(),
        instances: outside.iter().map(|&value| ((value, Form::Tensor), held)).collect(),
        made: BTreeSet::new(),
        approximated: Vec::new(),
        now: 0,
        device: 0,
        host: Bytes::ZERO,
        kernels: Nanos::ZERO,
        transfers: Nanos::ZERO,
        outcome: Outcome::default(),
    };
    let nothing = Default::default();
    for (now, event) in problem.events.iter().enumerate() {
        let stage = plan.stages().get(now).unwrap_or(&nothing);
        state.now = now;
        state.release(event);
        state.act(&stage.before, event.idle, event.may_replay)?;
        state.work(event)?;
        state.act(&stage.after, event.busy, false)?;
    }
    // The next iteration starts with the weights where this one found them.
    for value in outside {
        state.read(value, Form::Tensor)?;
    }
    let elapsed = state.kernels.max(state.transfers);
    let delay = elapsed - problem.events.iter().map(|event| event.duration).sum();
    Ok(Outcome { elapsed, delay, ..state.outcome })
}

/// One form of one value.
#[derive(Clone, Copy, Default)]
struct Instance {
    /// Its bytes are part of the events' own figures.
    is_held: bool,
    written_at: Nanos,
    read_until: Nanos,
}

struct State<'a> {
    problem: &'a Problem,
    storables: BTreeMap<(ValueId, Form), &'a Storable>,
    instances: BTreeMap<(ValueId, Form), Instance>,
    made: BTreeSet<ValueId>,
    /// What has been loaded from an inexact form for the present event.
    approximated: Vec<ValueId>,
    now: usize,
    /// The plan's own bytes on the device, less those of the roots that it has freed.
    device: i128,
    host: Bytes,
    /// When each lane is next free.
    kernels: Nanos,
    transfers: Nanos,
    outcome: Outcome,
}

impl State<'_> {
    fn release(&mut self, event: &Event) {
        for &value in &event.released {
            if self.set_held(value, false) {
                self.count(value, Form::Tensor, 1);
            }
        }
        for &value in &event.lost {
            match self.instances.get(&(value, Form::Tensor)) {
                Some(it) if it.is_held => drop(self.instances.remove(&(value, Form::Tensor))),
                None if self.is_root(value) => self.count(value, Form::Tensor, 1),
                _ => {}
            }
        }
    }

    fn work(&mut self, event: &Event) -> Result<(), Violation> {
        let approximated = std::mem::take(&mut self.approximated);
        for &value in event.needs.iter().filter(|value| !approximated.contains(value)) {
            self.kernels = self.kernels.max(self.read(value, Form::Tensor)?.written_at);
            if self.set_held(value, true) {
                self.count(value, Form::Tensor, -1);
            }
        }
        self.kernels += event.duration;
        for &value in &event.makes {
            let instance = Instance { is_held: true, ..Instance::default() };
            self.instances.insert((value, Form::Tensor), instance);
            self.made.insert(value);
        }
        self.measure(event.busy);
        Ok(())
    }

    /// `base`: the bytes in use that are not the plan's.
    fn act(&mut self, actions: &[Action], base: Bytes, may_replay: bool) -> Result<(), Violation> {
        let (graph, event, mut last_run) = (&self.problem.graph, self.now, None);
        for (index, &action) in actions.iter().enumerate() {
            match action {
                Action::Run(_) if !may_replay => return Err(Violation::ReplayForbidden { event }),
                Action::Run(op) => {
                    let position = Some(graph[op].position);
                    let is_new = graph[op].results().any(|value| !self.made.contains(&value));
                    if is_new || std::mem::replace(&mut last_run, position) >= position {
                        return Err(Violation::OutOfOrder { event, op });
                    }
                    self.run(op, &actions[index + 1..], base)?;
                }
                Action::Store(value, form) => {
                    let cost = self.storable(value, form)?.store_cost;
                    let done = self.convert(value, Form::Tensor, form, cost)?;
                    self.add(value, form, done);
                    self.measure(base);
                }
                Action::Load(value, form) => {
                    let cost = self.storable(value, form)?.load_cost;
                    let done = self.convert(value, form, form, cost)?;
                    if form.is_exact() {
                        self.add(value, Form::Tensor, done);
                        self.measure(base);
                    } else {
                        self.approximated.push(value);
                    }
                }
                Action::Free(value, form) => {
                    let instance = *self.read(value, form)?;
                    if instance.is_held && !self.is_root(value) {
                        return Err(Violation::Held { event, value });
                    }
                    self.kernels = self.kernels.max(instance.read_until);
                    self.instances.remove(&(value, form));
                    self.count(value, form, -1);
                }
            }
        }
        Ok(())
    }

    fn run(&mut self, op: OpId, next: &[Action], base: Bytes) -> Result<(), Violation> {
        let graph = &self.problem.graph;
        let frees = || next.iter().take_while(|action| matches!(action, Action::Free(..)));
        let mut during = base + graph[op].growth;
        for input in &graph[op].inputs {
            self.kernels = self.kernels.max(self.read(input.value, Form::Tensor)?.written_at);
            let free = Action::Free(input.value, Form::Tensor);
            if input.overwritten && !frees().any(|&action| action == free) {
                during += graph[input.value].bytes();
            }
        }
        self.measure(during);
        self.kernels += graph[op].cost;
        graph[op].results().for_each(|value| self.add(value, Form::Tensor, self.kernels));
        Ok(())
    }

    /// Reads the form `source` on the lane of the form `stored`, and returns when that ends.
    fn convert(
        &mut self,
        value: ValueId,
        source: Form,
        stored: Form,
        cost: Nanos,
    ) -> Result<Nanos, Violation> {
        let start = self.kernels.max(self.read(value, source)?.written_at);
        let lane = if stored.is_on_device() { &mut self.kernels } else { &mut self.transfers };
        *lane = start.max(*lane) + cost;
        let done = *lane;
        self.read(value, source)?.read_until = done;
        Ok(done)
    }

    fn read(&mut self, value: ValueId, form: Form) -> Result<&mut Instance, Violation> {
        let absent = Violation::Absent { event: self.now, value, form };
        self.instances.get_mut(&(value, form)).ok_or(absent)
    }

    fn add(&mut self, value: ValueId, form: Form, written_at: Nanos) {
        if !self.instances.contains_key(&(value, form)) {
            let is_held = form == Form::Tensor && self.is_root(value);
            let instance = Instance { is_held, written_at, read_until: written_at };
            self.instances.insert((value, form), instance);
            self.count(value, form, 1);
        }
    }

    /// Returns whether that is a change.
    fn set_held(&mut self, value: ValueId, is_held: bool) -> bool {
        let instance = self.instances.get_mut(&(value, Form::Tensor));
        instance.is_some_and(|it| std::mem::replace(&mut it.is_held, is_held) != is_held)
    }

    fn count(&mut self, value: ValueId, form: Form, sign: i64) {
        let bytes =
            self.storable(value, form).map_or(self.problem.graph[value].bytes(), |it| it.bytes);
        if form.is_on_device() {
            self.device += i128::from(sign) * i128::from(bytes.0);
        } else {
            self.host = if sign > 0 { self.host + bytes } else { self.host - bytes };
        }
    }

    fn measure(&mut self, base: Bytes) {
        self.outcome.peak.raise_to(Bytes((i128::from(base.0) + self.device).max(0) as u64));
        self.outcome.host_peak.raise_to(self.host);
    }

    fn storable(&self, value: ValueId, form: Form) -> Result<&Storable, Violation> {
        let refusal = Violation::NotStorable { event: self.now, value, form };
        self.storables.get(&(value, form)).copied().ok_or(refusal)
    }

    fn is_root(&self, value: ValueId) -> bool {
        self.problem.graph[value].producer().is_none()
    }
}
