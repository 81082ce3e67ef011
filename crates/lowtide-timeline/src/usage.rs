//! Who used the memory.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::labels::{Frame, Labels, NameId};
use crate::timeline::RECOMPUTE;
use crate::trace::{Action, Block, Kind, Trace};

/// What to group blocks by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum By {
    /// What they hold.
    Kind,
    /// The phase in which they were allocated.
    Phase,
    /// Their module.
    Module,
    /// The line of the user's code that allocated them or, failing that, the op.
    Line,
    /// The line of a library that the user's line had called.
    LibraryLine,
    /// The tensor in them.
    Tensor,
}

/// One group of blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Empty for the blocks of which this is not known.
    pub name: String,
    /// Its bytes that were active at the trace's peak.
    pub at_peak: u64,
    /// All the bytes that it allocated.
    pub allocated: u64,
    /// The number of its blocks.
    pub count: u64,
    /// The device's highest active level just after one of its allocations.
    pub peak_active: u64,
    /// Likewise for reserved memory.
    pub peak_reserved: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Kind(Kind),
    Name(NameId),
    Line(Frame),
}

/// The groups of blocks in `trace`, those that held most at the peak first.
pub fn usage(trace: &Trace, labels: &Labels, by: By) -> Vec<Usage> {
    usage_of(trace, labels, by, |_, _| true)
}

/// The groups of the tensors that lowtide made again, those that allocated most first.
pub fn recomputed(trace: &Trace, labels: &Labels, by: By) -> Vec<Usage> {
    let counts =
        |block: &Block, phase| block.kind == Kind::Activations && labels.text(phase) == RECOMPUTE;
    let mut groups = usage_of(trace, labels, by, counts);
    groups.sort_by_key(|group| Reverse(group.allocated));
    groups
}

/// `counts` is given each block and its phase.
fn usage_of(
    trace: &Trace,
    labels: &Labels,
    by: By,
    counts: impl Fn(&Block, NameId) -> bool,
) -> Vec<Usage> {
    let peak = trace.peak_moment().map_or(0, |(event, _)| event);
    let mut sources = FxHashMap::default();
    let mut indices = FxHashMap::default();
    let mut groups: Vec<(Key, Usage)> = Vec::new();
    let mut counted_in = vec![None::<u32>; trace.blocks.len()];
    let mut phase = NameId::default();
    for (index, (event, level)) in trace.events.iter().zip(trace.levels()).enumerate() {
        match event.action {
            Action::Phase(name) => phase = name,
            Action::Alloc(id) if counts(&trace[id], phase) => {
                let block = &trace[id];
                let key = match by {
                    By::Kind => Key::Kind(block.kind),
                    By::Phase => Key::Name(phase),
                    By::Module => Key::Name(block.module),
                    By::Tensor => Key::Name(block.tensor),
                    By::Line => sources
                        .entry(block.stack)
                        .or_insert_with(|| labels.source(block.stack))
                        .map_or(Key::Name(block.op), Key::Line),
                    By::LibraryLine => sources
                        .entry(block.stack)
                        .or_insert_with(|| labels.library_source(block.stack))
                        .map_or(Key::Name(NameId::default()), Key::Line),
                };
                let group = *indices.entry(key).or_insert_with(|| {
                    groups.push((key, Usage::default()));
                    groups.len() - 1
                });
                let usage = &mut groups[group].1;
                usage.allocated = usage.allocated.saturating_add(block.size);
                usage.count += 1;
                if index >= trace.opening {
                    usage.peak_active = usage.peak_active.max(level.active);
                    usage.peak_reserved = usage.peak_reserved.max(level.reserved);
                }
                if index <= peak {
                    usage.at_peak += block.size;
                    counted_in[id.0 as usize] = Some(group as u32);
                }
            }
            Action::Defer(id) | Action::Free(id) if index <= peak => {
                if let Some(group) = counted_in[id.0 as usize].take() {
                    groups[group as usize].1.at_peak -= trace[id].size;
                }
            }
            _ => {}
        }
    }
    groups.sort_by_key(|(_, usage)| Reverse((usage.at_peak, usage.allocated)));
    let name = |key| match key {
        Key::Kind(kind) => kind.name().into(),
        Key::Name(name) => labels.text(name).into(),
        Key::Line(frame) => labels.describe(frame),
    };
    groups.into_iter().map(|(key, usage)| Usage { name: name(key), ..usage }).collect()
}
