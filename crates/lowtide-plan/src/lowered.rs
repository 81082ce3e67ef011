//! Restates a problem so that the only choice left is which ops to run again, and turns that
//! choice back into actions.
//!
//! Roots stay where they are, and so drop out. If a value has an exact form, its producer is taken
//! to make that form, and a second op to load the tensor from it. `lossy.rs` sees to the others.

use lowtide_units::Bytes;
use smallvec::SmallVec;

use crate::graph::{Input, NewOp, OpId, Residence, ValueId, ValueMap};
use crate::plan::{Action, Stage};
use crate::problem::{Event, Form, Problem, Storable};

pub(crate) struct Lowered {
    /// Its storables are those that are not exact.
    pub problem: Problem,
    /// What each of its ops and values stands for.
    actions: Vec<Action>,
    meanings: ValueMap<(ValueId, Form)>,
    /// For a stored form: the tensor that is loaded from it.
    loaded: ValueMap<Option<ValueId>>,
}

impl Lowered {
    pub fn new(source: &Problem) -> Lowered {
        let storables = first_choices(source);
        let mut this = Lowered {
            problem: Problem::default(),
            actions: Vec::new(),
            meanings: ValueMap::default(),
            loaded: ValueMap::default(),
        };
        let (mut tensors, mut stored) = (ValueMap::default(), ValueMap::default());
        for id in source.graph.ops() {
            let op = &source.graph[id];
            let input = |it: &Input| Some(Input { value: tensors[it.value]?, ..*it });
            let inputs = op.inputs.iter().filter_map(input).collect();
            let mut run = NewOp { inputs, cost: op.cost, growth: op.growth, ..NewOp::default() };
            let mut loads = SmallVec::<[_; 1]>::new();
            for value in op.results() {
                let bytes = source.graph[value].bytes();
                let tensor = this.add_value(bytes, value, Form::Tensor);
                tensors[value] = Some(tensor);
                let Some(it) = storables[value].filter(|it| it.form.is_exact()) else {
                    run.outputs.push(Some(tensor));
                    continue;
                };
                let copy = this.add_value(device_bytes(it), value, it.form);
                (stored[value], this.loaded[copy]) = (Some(copy), Some(tensor));
                run.outputs.push(Some(copy));
                run.growth += device_bytes(it);
                // An op with more results is often replayed for those alone, and stores nothing then.
                if op.results().count() == 1 {
                    run.cost += it.store_cost;
                }
                // A value that is loaded was also stored when it was first released.
                let load = NewOp::converting(copy, tensor, it.store_cost + it.load_cost, bytes);
                loads.push((load, Action::Load(value, it.form)));
            }
            for (op, action) in [(run, Action::Run(id))].into_iter().chain(loads) {
                this.problem.graph.add_op(op);
                this.actions.push(action);
            }
        }

        let lower = |values: &[ValueId]| values.iter().filter_map(|&it| tensors[it]).collect();
        for event in &source.events {
            let (released, lost) = (lower(&event.released), lower(&event.lost));
            let (needs, mut makes) = (lower(&event.needs), lower(&event.makes));
            Vec::extend(&mut makes, event.makes.iter().filter_map(|&it| stored[it]));
            this.problem.events.push(Event { released, lost, needs, makes, ..*event });
        }
        for it in source.graph.values().filter_map(|value| storables[value]) {
            if let Some(copy) = stored[it.value] {
                this.problem.events[it.event - 1].busy += device_bytes(it);
                this.problem.events[it.event].released.push(copy);
            } else if let Some(value) = tensors[it.value] {
                this.problem.storables.push(Storable { value, ..it });
            }
        }
        this.problem.storables.sort_by_key(|it| it.event);
        this
    }

    fn add_value(&mut self, bytes: Bytes, meaning: ValueId, form: Form) -> ValueId {
        let value = self.problem.graph.add_value(bytes, Residence::Absent);
        self.meanings[value] = (meaning, form);
        value
    }

    /// The actions that store `lossy` and run `replays`, which were planned for the events of `rest`.
    pub fn lift(&self, rest: &Problem, replays: &[Vec<OpId>], lossy: &[Storable]) -> Vec<Stage> {
        let mut stages = vec![Stage::default(); rest.events.len()];
        let mut last_uses = last_uses(rest, replays).into_iter().peekable();
        let mut is_resident = ValueMap::<bool>::default();
        let mut is_held = ValueMap::<bool>::default();
        for (now, (event, ops)) in rest.events.iter().zip(replays).enumerate() {
            event.released.iter().for_each(|&value| is_held[value] = false);
            for &value in &event.lost {
                is_resident[value] &= !std::mem::take(&mut is_held[value]);
            }
            for slot in 0..=ops.len() {
                let op = slot.checked_sub(1).map(|index| ops[index]);
                let mut made: SmallVec<[ValueId; 2]> = match op {
                    Some(op) => rest.graph[op].results().collect(),
                    None => event.released.iter().copied().collect(),
                };
                op.iter().for_each(|_| made.iter().for_each(|&it| is_resident[it] = true));
                made.retain(|value| self.loaded[*value].is_some());
                let actions = &mut stages[now].before;
                actions.extend(op.map(|op| self.actions[op.index()]));
                while let Some((.., value)) = last_uses.next_if(|it| (it.0, it.1) == (now, slot)) {
                    is_resident[value] = false;
                    let (meaning, form) = self.meanings[value];
                    // A form that is never loaded is not stored either.
                    actions.extend((!made.contains(&value)).then_some(Action::Free(meaning, form)));
                }
                for copy in made {
                    let (value, form) = self.meanings[copy];
                    let is_used = is_resident[copy] && !is_held[copy];
                    let store = is_used.then_some(Action::Store(value, form));
                    if op.is_none() {
                        stages[now - 1].after.extend(store);
                        continue;
                    }
                    let is_passing = self.loaded[copy].is_some_and(|tensor| !is_resident[tensor]);
                    let free = is_passing.then_some(Action::Free(value, Form::Tensor));
                    stages[now].before.extend(store.into_iter().chain(free));
                }
            }
            for &value in event.needs.iter().chain(&event.makes) {
                (is_resident[value], is_held[value]) = (true, true);
            }
        }
        self.lift_lossy(lossy, &mut stages);
        stages
    }

    fn lift_lossy(&self, lossy: &[Storable], stages: &mut [Stage]) {
        let mut stored = ValueMap::<Option<(Storable, usize)>>::default();
        lossy.iter().for_each(|&it| stored[it.value] = Some((it, it.event)));
        for (now, event) in self.problem.events.iter().enumerate() {
            for &value in &event.needs {
                if let Some((it, last)) = stored[value].as_mut().filter(|it| it.0.event <= now) {
                    stages[now].before.push(Action::Load(self.meanings[value].0, it.form));
                    *last = now;
                }
            }
        }
        for (it, last) in lossy.iter().filter_map(|it| stored[it.value]) {
            let value = self.meanings[it.value].0;
            stages[it.event - 1].after.push(Action::Store(value, it.form));
            stages[last].after.push(Action::Free(value, it.form));
        }
    }
}

fn device_bytes(storable: Storable) -> Bytes {
    if storable.form.is_on_device() { storable.bytes } else { Bytes::ZERO }
}

/// For each value, the first form that is on offer as its first hold ends.
fn first_choices(problem: &Problem) -> ValueMap<Option<Storable>> {
    let mut first_end = ValueMap::<Option<(usize, bool)>>::default();
    for (now, event) in problem.events.iter().enumerate().rev() {
        event.lost.iter().for_each(|&value| first_end[value] = Some((now, false)));
        event.released.iter().for_each(|&value| first_end[value] = Some((now, true)));
    }
    let mut choices = ValueMap::default();
    for &it in problem.storables.iter().rev() {
        if first_end[it.value] == Some((it.event, true)) {
            choices[it.value] = Some(it);
        }
    }
    choices
}

/// Where each copy is last used, in order: the event, and how many of its replays have run.
fn last_uses(problem: &Problem, replays: &[Vec<OpId>]) -> Vec<(usize, usize, ValueId)> {
    let (graph, mut ends) = (&problem.graph, Vec::new());
    let mut latest = ValueMap::<Option<(usize, usize, ValueId)>>::default();
    let mut is_held = ValueMap::<bool>::default();
    for (now, (event, ops)) in problem.events.iter().zip(replays).enumerate() {
        for &value in &event.released {
            if std::mem::take(&mut is_held[value]) {
                latest[value] = Some((now, 0, value));
            }
        }
        event.lost.iter().for_each(|&value| is_held[value] = false);
        for (slot, &op) in (1..).zip(ops) {
            for value in graph[op].operands().filter(|&value| !is_held[value]) {
                latest[value] = Some((now, slot, value));
            }
            for value in graph[op].results().filter(|&value| !is_held[value]) {
                ends.extend(latest[value].replace((now, slot, value)));
            }
        }
        for &value in event.needs.iter().chain(&event.makes) {
            (is_held[value], latest[value]) = (true, None);
        }
    }
    ends.extend(graph.values().filter_map(|value| latest[value]));
    ends.sort_unstable();
    ends
}
