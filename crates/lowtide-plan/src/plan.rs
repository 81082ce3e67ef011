//! A plan: the actions around each event, and what they imply for each copy of a value.

use smallvec::SmallVec;

use crate::graph::{OpId, ValueId, ValueMap};
use crate::problem::{Form, Problem};

/// One thing that a plan does. A transfer runs beside the kernels, until its result is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Runs an op again. An input that it overwrites is copied first, unless it is freed next.
    Run(OpId),
    /// Makes a copy of a value in another form.
    Store(ValueId, Form),
    /// Makes the tensor from such a copy.
    Load(ValueId, Form),
    /// Frees one form of a value.
    Free(ValueId, Form),
}

/// The actions around one event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stage {
    /// Once the event's values are released, and before its own work.
    pub before: Vec<Action>,
    /// As its own work ends.
    pub after: Vec<Action>,
}

/// The events at which one copy of a value is made and last used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Lifetime {
    form: Form,
    made: u32,
    last_use: u32,
}

/// One [`Stage`] for each event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    stages: Vec<Stage>,
    lifetimes: ValueMap<SmallVec<[Lifetime; 2]>>,
}

impl Plan {
    /// A plan that has yet to be checked.
    pub fn new(problem: &Problem, stages: Vec<Stage>) -> Plan {
        let (graph, mut plan) = (&problem.graph, Plan::default());
        let (mut is_resident, mut is_held) = (ValueMap::default(), ValueMap::<bool>::default());
        for (now, (event, stage)) in (0..).zip(problem.events.iter().zip(&stages)) {
            event.released.iter().for_each(|&value| is_held[value] = false);
            for &value in &event.lost {
                is_resident[value] &= !std::mem::take(&mut is_held[value]);
            }
            let mut served = SmallVec::<[ValueId; 4]>::new();
            for &action in &stage.before {
                match action {
                    Action::Run(op) => {
                        for input in graph[op].operands().filter(|&input| !is_held[input]) {
                            plan.note_use(input, Form::Tensor, now);
                        }
                        for result in graph[op].results() {
                            if !std::mem::replace(&mut is_resident[result], true) {
                                plan.note_copy(result, Form::Tensor, now);
                            }
                        }
                    }
                    Action::Store(value, form) => plan.note_copy(value, form, now),
                    Action::Load(value, form) => {
                        plan.note_use(value, form, now);
                        if form.is_exact() {
                            is_resident[value] = true;
                            plan.note_copy(value, Form::Tensor, now);
                        } else {
                            served.push(value);
                        }
                    }
                    Action::Free(value, form) => is_resident[value] &= form != Form::Tensor,
                }
            }
            for &value in event.needs.iter().filter(|value| !served.contains(value)) {
                plan.note_use(value, Form::Tensor, now);
                is_held[value] = true;
            }
            for &value in &event.makes {
                plan.note_copy(value, Form::Tensor, now);
                (is_resident[value], is_held[value]) = (true, true);
            }
            for &action in &stage.after {
                if let Action::Store(value, form) = action {
                    // It counts from the start, since another run may release the value sooner.
                    plan.note_copy(value, form, 0);
                }
            }
        }
        Plan { stages, ..plan }
    }

    fn note_copy(&mut self, value: ValueId, form: Form, now: u32) {
        self.lifetimes[value].push(Lifetime { form, made: now, last_use: now });
    }

    fn note_use(&mut self, value: ValueId, form: Form, now: u32) {
        if let Some(copy) = self.lifetimes[value].iter_mut().rfind(|copy| copy.form == form) {
            copy.last_use = now;
        }
    }

    /// The actions around each event.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// Whether the copy of `value` in `form` that exists at `event` is used at a later event.
    pub fn keeps(&self, value: ValueId, form: Form, event: usize) -> bool {
        let exists = |copy: &&Lifetime| copy.form == form && copy.made as usize <= event;
        self.lifetimes[value].iter().rfind(exists).is_some_and(|it| event < it.last_use as usize)
    }

    /// Whether there is ever a copy of `value` in `form`.
    pub fn has_copy(&self, value: ValueId, form: Form) -> bool {
        self.lifetimes[value].iter().any(|copy| copy.form == form)
    }

    /// What is made before `event` for the sake of later events.
    pub fn made_early(&self, problem: &Problem, event: usize) -> Vec<(ValueId, Form)> {
        let mut made = Vec::new();
        for &action in &self.stages[event].before {
            match action {
                Action::Run(op) => {
                    made.extend(problem.graph[op].results().map(|value| (value, Form::Tensor)));
                }
                Action::Store(value, form) => made.push((value, form)),
                Action::Load(value, form) if form.is_exact() => made.push((value, Form::Tensor)),
                Action::Load(..) | Action::Free(..) => {}
            }
        }
        made.retain(|&(value, form)| self.keeps(value, form, event));
        made
    }
}
