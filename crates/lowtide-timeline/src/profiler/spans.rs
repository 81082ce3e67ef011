//! The ops, modules and Python calls that were running on a thread when it allocated.

use super::trace::Record;
use crate::labels::{Frame, Labels, NameId};
use crate::roles::Role;
use crate::trace::Block;

/// Spans are looked at this far out.
const DEEPEST: usize = 512;

#[derive(Clone, Copy)]
enum What {
    Op { name: NameId, builds_graph: bool },
    Module(NameId),
    Function(Frame),
    Other,
}

struct Span {
    end: f64,
    what: What,
    role: Role,
    /// The line that called it, which only newer traces tell.
    caller: Option<(NameId, u32)>,
}

/// One thread's spans, gone through in order of time.
#[derive(Default)]
pub(super) struct Spans<'a> {
    /// The latest first.
    waiting: Vec<&'a Record<'a>>,
    /// The outermost first.
    open: Vec<Span>,
}

impl<'a> Spans<'a> {
    pub fn new(mut waiting: Vec<&'a Record<'a>>) -> Spans<'a> {
        waiting.sort_by(|a, b| a.ts.total_cmp(&b.ts).then(b.dur.total_cmp(&a.dur)));
        waiting.reverse();
        Spans { waiting, open: Vec::new() }
    }

    /// Gives `block` the op, module and stack of the moment `time`, and returns their role.
    pub fn label(&mut self, block: &mut Block, time: f64, labels: &mut Labels) -> Role {
        while self.open.pop_if(|span| span.end < time).is_some() {}
        while let Some(record) = self.waiting.pop_if(|record| record.ts <= time) {
            if record.ts + record.dur >= time {
                self.open.push(Span::read(record, labels));
            }
        }
        let (mut role, mut frames, mut caller) = (Role::Unknown, Vec::new(), None);
        let mut is_forward = false;
        for span in self.open.iter().rev().take(DEEPEST).filter(|span| span.end >= time) {
            role = role.called_from(span.role);
            match span.what {
                What::Op { name, builds_graph } if frames.is_empty() => {
                    (block.op, is_forward) = (name, builds_graph);
                }
                What::Module(name) if block.module == NameId::default() => block.module = name,
                What::Function(frame) => {
                    let call = caller.take().filter(|&(file, _)| file == frame.file);
                    frames.push(Frame { line: call.map_or(frame.line, |(_, line)| line), ..frame });
                }
                _ => {}
            }
            caller = span.caller.or(caller);
        }
        block.stack = labels.stack(&labels.abridge(&frames));
        // With no Python calls in the trace, this is the only sign of a forward.
        if role == Role::Unknown && frames.is_empty() && is_forward { Role::Forward } else { role }
    }
}

impl Span {
    fn read(record: &Record, labels: &mut Labels) -> Span {
        let name = &*record.name;
        let node = name.strip_prefix("autograd::engine::evaluate_function: ");
        let (what, role) = if let Some(node) = node {
            (What::Op { name: labels.name(node), builds_graph: false }, Role::Backward)
        } else if let Some(module) = name.strip_prefix("nn.Module: ") {
            (What::Module(labels.name(module)), Role::Forward)
        } else if name.starts_with("Optimizer.step#") {
            (What::Other, Role::Optimizer)
        } else if record.cat == "cpu_op" {
            let builds_graph = record.args.sequence.is_some();
            (What::Op { name: labels.name(name), builds_graph }, Role::Unknown)
        } else if let Some((file, line, function)) = split_call(name) {
            let frame = Frame { file: labels.name(file), line, function: labels.name(function) };
            (What::Function(frame), Role::of_python(file, function))
        } else {
            (What::Other, Role::Unknown)
        };
        let caller = record.args.caller.rsplit_once(':');
        let caller = caller.and_then(|(file, line)| Some((labels.name(file), line.parse().ok()?)));
        Span { end: record.ts + record.dur, what, role, caller }
    }
}

/// Takes `train.py(12): step` apart.
fn split_call(name: &str) -> Option<(&str, u32, &str)> {
    let (place, function) = name.rsplit_once("): ")?;
    let (file, line) = place.rsplit_once('(')?;
    Some((file, line.parse().ok()?, function))
}
