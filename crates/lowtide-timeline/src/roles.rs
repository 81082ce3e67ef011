//! Phases and kinds, guessed from where each block was allocated and how long it lived.

use rustc_hash::FxHashMap;

use crate::labels::Labels;
use crate::trace::{Action, Block, BlockId, Event, Kind, Trace};

/// What the code in a stack is doing. Of several signs, the later variant wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Role {
    /// No frames at all: none were recorded, or the thread runs no Python.
    #[default]
    Silent,
    Unknown,
    Setup,
    Optimizer,
    /// Trainers run forward inside the optimizer's closure.
    Forward,
    Backward,
    /// A checkpoint's forward, inside backward.
    Recompute,
    EmptyCache,
}

impl Role {
    /// What a Python function is a sign of.
    pub fn of_python(file: &str, function: &str) -> Role {
        let is_optimizers =
            file.rsplit(['/', '\\']).next().is_some_and(|name| name.contains("optim"));
        match function {
            "empty_cache" => Role::EmptyCache,
            "backward" | "_engine_run_backward" => Role::Backward,
            "recompute_fn" => Role::Recompute,
            "forward" | "_call_impl" => Role::Forward,
            // An averaged model is a copy of the weights.
            "__init__" if file.ends_with("swa_utils.py") => Role::Setup,
            _ if file.ends_with("swa_utils.py") => Role::Unknown,
            _ if file.contains("torch/optim/") || file.contains("torch\\optim\\") => {
                Role::Optimizer
            }
            "step" | "__init__" if is_optimizers => Role::Optimizer,
            "__init__" | "_apply" | "from_pretrained" => Role::Setup,
            _ => Role::Unknown,
        }
    }

    /// The role of a stack that has this one so far, and is called from an `outer` frame.
    pub fn called_from(self, outer: Role) -> Role {
        match (self, outer) {
            (Role::Forward, Role::Backward) => Role::Recompute,
            _ => self.max(outer),
        }
    }
}

/// What has happened since a phase began.
#[derive(Default)]
struct Stretch {
    made: Vec<BlockId>,
    /// The size of each weight that was freed, and how many blocks had been made by then.
    lost_weights: Vec<(u64, usize)>,
}

/// Gives the blocks their kinds, and marks the phases.
pub(crate) fn infer(trace: &mut Trace, role_of: impl Fn(BlockId) -> Role, labels: &mut Labels) {
    for (index, block) in trace.blocks.iter_mut().enumerate() {
        block.kind = lasting(role_of(BlockId(index as u32)));
    }
    if trace.blocks.iter().all(|block| block.kind == Kind::Other) {
        return;
    }
    let mut events = Vec::with_capacity(trace.events.len());
    events.extend_from_slice(&trace.events[..trace.opening]);
    let mut phase = Role::Unknown;
    let (mut stretch, mut freed) = (Stretch::default(), vec![false; trace.blocks.len()]);
    for &event in &trace.events[trace.opening..] {
        match event.action {
            Action::Alloc(id) | Action::Refuse(id) => {
                let next = next_phase(phase, role_of(id));
                if next != phase {
                    std::mem::take(&mut stretch).close(&mut trace.blocks, &freed, phase, next);
                    phase = next;
                    // The segments that a request causes belong to its phase.
                    let is_driver = |event: &&Event| matches!(event.action, Action::Reserve(_));
                    let caused = events[trace.opening..].iter().rev().take_while(is_driver).count();
                    let at = events.len() - caused;
                    let time_us = events.get(at).unwrap_or(&event).time_us;
                    events.insert(
                        at,
                        Event { time_us, action: Action::Phase(labels.name(name(phase))) },
                    );
                }
                stretch.made.push(id);
            }
            Action::Defer(id) | Action::Free(id) => {
                let is_first = !std::mem::replace(&mut freed[id.0 as usize], true);
                let block = &trace.blocks[id.0 as usize];
                if is_first && block.kind == Kind::Weights {
                    stretch.lost_weights.push((block.requested, stretch.made.len()));
                }
            }
            _ => {}
        }
        events.push(event);
    }
    stretch.close(&mut trace.blocks, &freed, phase, Role::Unknown);
    for (index, block) in trace.blocks.iter_mut().enumerate() {
        if role_of(BlockId(index as u32)) == Role::Recompute {
            block.kind = Kind::Activations;
        }
    }
    trace.events = events;
}

impl Stretch {
    fn close(self, blocks: &mut [Block], freed: &[bool], phase: Role, next: Role) {
        // Without a backward, what forward makes is all there is to see.
        let keeps_all = phase == Role::Unknown || phase == Role::Forward && next != Role::Backward;
        for id in &self.made {
            let temporary = freed[id.0 as usize] && !keeps_all;
            blocks[id.0 as usize].kind = if temporary { Kind::Scratch } else { lasting(phase) };
        }
        if !matches!(phase, Role::Optimizer | Role::Unknown) {
            return;
        }
        // An update such as `p.data = p.data - step` makes the new weight and then frees the old.
        let (mut heirs, mut seen) = (FxHashMap::<u64, Vec<usize>>::default(), 0);
        for (size, n_made) in self.lost_weights {
            let made = self.made[seen..n_made].iter().map(|id| id.0 as usize);
            for index in made.filter(|&index| !freed[index]) {
                heirs.entry(blocks[index].requested).or_default().push(index);
            }
            seen = n_made;
            if let Some(heir) = heirs.get_mut(&size).and_then(Vec::pop) {
                blocks[heir].kind = Kind::Weights;
            }
        }
    }
}

fn next_phase(phase: Role, role: Role) -> Role {
    match (phase, role) {
        // Without C++ frames, autograd's thread shows as an empty stack.
        (Role::Forward | Role::Backward, Role::Silent) => Role::Backward,
        (_, Role::Recompute) => Role::Backward,
        // The loss is often computed outside any module.
        (Role::Forward, Role::Unknown) => Role::Forward,
        (_, Role::Silent | Role::EmptyCache) => Role::Unknown,
        _ => role,
    }
}

/// The kind of a block that outlives the phase that made it.
fn lasting(phase: Role) -> Kind {
    match phase {
        Role::Setup => Kind::Weights,
        Role::Forward | Role::Recompute => Kind::Activations,
        Role::Backward => Kind::Gradients,
        Role::Optimizer => Kind::Optimizer,
        Role::Silent | Role::Unknown | Role::EmptyCache => Kind::Other,
    }
}

fn name(phase: Role) -> &'static str {
    match phase {
        Role::Setup => "setup",
        Role::Forward => "forward",
        Role::Backward | Role::Recompute => "backward",
        Role::Optimizer => "optimizer",
        Role::Silent | Role::Unknown | Role::EmptyCache => "",
    }
}
