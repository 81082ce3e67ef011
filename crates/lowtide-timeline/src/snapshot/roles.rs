//! Phases and kinds, guessed from where each block was allocated and how long it lived.

use super::history::Draft;
use super::stacks::{Role, SiteFacts};
use crate::labels::Labels;
use crate::trace::{Action, Event, Kind};

/// Labels the blocks and marks the phases.
pub(super) fn infer(draft: &mut Draft, sites: &[SiteFacts], labels: &mut Labels) {
    let Draft { trace, facts, .. } = draft;
    let site = |index: usize| sites[facts[index].site.0 as usize];
    for (index, block) in trace.blocks.iter_mut().enumerate() {
        (block.stack, block.op, block.kind) =
            (site(index).stack, site(index).op, lasting(site(index).role));
    }
    if trace.blocks.iter().all(|block| block.kind == Kind::Other) {
        return;
    }
    let mut events = Vec::with_capacity(trace.events.len());
    events.extend_from_slice(&trace.events[..trace.opening]);
    let mut phase = Role::Unknown;
    // The blocks made in this phase, and whether each block has been freed.
    let (mut made, mut freed) = (Vec::new(), vec![false; trace.blocks.len()]);
    let mut close = |made: &mut Vec<usize>, freed: &[bool], phase, next| {
        // Without a backward, what forward makes is all there is to see.
        let keeps_all = phase == Role::Unknown || phase == Role::Forward && next != Role::Backward;
        for index in made.drain(..) {
            let temporary = freed[index] && !keeps_all;
            trace.blocks[index].kind = if temporary { Kind::Scratch } else { lasting(phase) };
        }
    };
    for &event in &trace.events[trace.opening..] {
        match event.action {
            Action::Alloc(id) | Action::Refuse(id) => {
                let next = next_phase(phase, site(id.0 as usize).role);
                if next != phase {
                    close(&mut made, &freed, phase, next);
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
                made.push(id.0 as usize);
            }
            Action::Defer(id) | Action::Free(id) => freed[id.0 as usize] = true,
            _ => {}
        }
        events.push(event);
    }
    close(&mut made, &freed, phase, Role::Unknown);
    trace.events = events;
}

fn next_phase(phase: Role, role: Role) -> Role {
    match (phase, role) {
        // Without C++ frames, autograd's thread shows as an empty stack.
        (Role::Forward | Role::Backward, Role::Silent) => Role::Backward,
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
        Role::Forward => Kind::Activations,
        Role::Backward => Kind::Gradients,
        Role::Optimizer => Kind::Optimizer,
        Role::Silent | Role::Unknown | Role::EmptyCache => Kind::Other,
    }
}

fn name(phase: Role) -> &'static str {
    match phase {
        Role::Setup => "setup",
        Role::Forward => "forward",
        Role::Backward => "backward",
        Role::Optimizer => "optimizer",
        Role::Silent | Role::Unknown | Role::EmptyCache => "",
    }
}
