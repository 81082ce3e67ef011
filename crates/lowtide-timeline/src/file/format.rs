//! Our file, version 1, as docs/file-format.md describes it. Files of it must open for ever.
//!
//! The types here are the format. They are apart from the timeline's so that those can change.

use serde::{Deserialize, Serialize};

use super::rows::{capped, is_too_long};
use super::{MAX_EVENTS, MAX_SIZE, Malformed};
use crate::labels::{Frame, Labels, NameId, StackId};
use crate::timeline::{Budgeting, Origin, Timeline};
use crate::trace::{
    Action, Block, BlockId, Device, Event, Kind, Lack, Lane, Segment, SegmentId, Trace,
};

const FORMAT: &str = "lowtide";
const VERSION: u64 = 1;

#[derive(Deserialize)]
struct Header {
    format: Option<String>,
    version: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct File {
    format: String,
    version: u64,
    #[serde(with = "OriginWord")]
    origin: Origin,
    notes: Vec<String>,
    #[serde(deserialize_with = "capped")]
    names: Vec<String>,
    /// Frames of file, line and function.
    #[serde(deserialize_with = "capped")]
    stacks: Vec<Vec<(u32, u32, u32)>>,
    traces: Vec<TraceRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    budget: Option<BudgetRecord>,
}

#[derive(Serialize, Deserialize)]
struct BudgetRecord {
    device: String,
    steps: u64,
    figures: Vec<(String, String)>,
    marks: Vec<(String, u64)>,
    #[serde(default)]
    tiled: Vec<(u64, String)>,
}

#[derive(Serialize, Deserialize)]
struct TraceRecord {
    device: String,
    settings: String,
    capacity: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    recovered: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lacks: Option<Lack>,
    opening: usize,
    #[serde(deserialize_with = "capped")]
    blocks: Vec<BlockRow>,
    /// Address, size, stream, pool, small, expandable.
    #[serde(deserialize_with = "capped")]
    segments: Vec<(u64, u64, u32, u32, bool, bool)>,
    /// Time, verb, operand.
    #[serde(deserialize_with = "capped")]
    events: Vec<(u64, Verb, u64)>,
}

/// Requested, size, address, stream, pool, kind, module, op, tensor, stack.
#[derive(Serialize, Deserialize)]
struct BlockRow(
    u64,
    u64,
    Option<u64>,
    u32,
    u32,
    #[serde(with = "KindWord")] Kind,
    u32,
    u32,
    u32,
    u32,
);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Origin", rename_all = "snake_case")]
enum OriginWord {
    Profile,
    Estimate,
    Snapshot,
    Profiler,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Kind", rename_all = "snake_case")]
enum KindWord {
    Weights,
    Gradients,
    Optimizer,
    Activations,
    Scratch,
    Other,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Verb {
    Alloc,
    Defer,
    Free,
    Refuse,
    Reserve,
    Release,
    Reserved,
    EmptyCache,
    Phase,
}

pub(super) fn write(timeline: &Timeline) -> Vec<u8> {
    let Labels { names, stacks, .. } = &timeline.labels;
    let frame = |frame: &Frame| (frame.file.0, frame.line, frame.function.0);
    let file = File {
        format: FORMAT.into(),
        version: VERSION,
        origin: timeline.origin,
        notes: timeline.notes.clone(),
        names: names.items.iter().map(|name| name.to_string()).collect(),
        stacks: stacks.items.iter().map(|stack| stack.iter().map(frame).collect()).collect(),
        traces: timeline.traces.iter().map(record).collect(),
        budget: timeline.budget.clone().map(
            |Budgeting { device, steps, figures, marks, tiled }| BudgetRecord {
                device: device.to_string(),
                steps,
                figures,
                marks,
                tiled,
            },
        ),
    };
    let mut bytes = serde_json::to_vec(&file).expect("plain data can always be written as JSON");
    bytes.push(b'\n');
    bytes
}

fn record(trace: &Trace) -> TraceRecord {
    let block = |block: &Block| {
        let Block { requested, size, address, lane, kind, module, op, tensor, stack } = *block;
        // Only a refused request can be this large.
        let (requested, size) = (requested.min(MAX_SIZE), size.min(MAX_SIZE));
        let Lane { stream, pool } = lane;
        BlockRow(requested, size, address, stream, pool, kind, module.0, op.0, tensor.0, stack.0)
    };
    let segment = |segment: &Segment| {
        let Segment { address, size, lane, small, expandable } = *segment;
        (address, size, lane.stream, lane.pool, small, expandable)
    };
    let event = |event: &Event| {
        let (verb, operand) = match event.action {
            Action::Alloc(id) => (Verb::Alloc, id.0.into()),
            Action::Defer(id) => (Verb::Defer, id.0.into()),
            Action::Free(id) => (Verb::Free, id.0.into()),
            Action::Refuse(id) => (Verb::Refuse, id.0.into()),
            Action::Reserve(id) => (Verb::Reserve, id.0.into()),
            Action::Release(id) => (Verb::Release, id.0.into()),
            Action::Reserved(bytes) => (Verb::Reserved, bytes),
            Action::EmptyCache => (Verb::EmptyCache, 0),
            Action::Phase(name) => (Verb::Phase, name.0.into()),
        };
        (event.time_us, verb, operand)
    };
    TraceRecord {
        device: trace.device.to_string(),
        settings: trace.settings.clone(),
        capacity: trace.capacity,
        recovered: trace.is_recovered,
        lacks: trace.lacks,
        opening: trace.opening,
        blocks: trace.blocks.iter().map(block).collect(),
        segments: trace.segments.iter().map(segment).collect(),
        events: trace.events.iter().map(event).collect(),
    }
}

pub(super) fn read(bytes: &[u8]) -> Result<Timeline, Malformed> {
    let file: File = serde_json::from_slice(bytes).map_err(|error| diagnose(bytes, &error))?;
    check_header(Header { format: Some(file.format), version: Some(file.version) })?;
    let total = |count: fn(&TraceRecord) -> usize| file.traces.iter().map(count).sum::<usize>();
    if total(|trace| trace.events.len().max(trace.blocks.len())) > MAX_EVENTS {
        return Err(Malformed::TooLong);
    }
    let mut labels = Labels::default();
    let names = file.names.iter().map(|name| labels.name(name)).collect();
    let mut ids = Ids { names, stacks: Vec::new() };
    for stack in file.stacks {
        let frame = |(file, line, function): (u32, u32, u32)| {
            Ok(Frame { file: ids.name(file.into())?, line, function: ids.name(function.into())? })
        };
        let frames: Vec<_> = stack.into_iter().map(frame).collect::<Result<_, Malformed>>()?;
        ids.stacks.push(labels.stack(&frames));
    }
    let traces = file.traces.into_iter().map(|record| ids.trace(record));
    let traces = traces.collect::<Result<_, _>>()?;
    let budget = file.budget.map(|BudgetRecord { device, steps, figures, marks, tiled }| {
        parse_device(&device).map(|device| Budgeting { device, steps, figures, marks, tiled })
    });
    Ok(Timeline {
        origin: file.origin,
        notes: file.notes,
        labels,
        traces,
        budget: budget.transpose()?,
    })
}

fn parse_device(text: &str) -> Result<Device, Malformed> {
    let unknown = || Malformed::Damaged("a device is none of cpu, cuda:N and mps".into());
    Device::parse(text).ok_or_else(unknown)
}

/// Whether `text` begins as our files do.
pub(super) fn has_our_head(text: &[u8]) -> bool {
    text[..text.len().min(64)].windows(9).any(|word| word == b"\"lowtide\"")
}

/// Tells a cut or damaged file of ours from a newer one, and from other JSON.
fn diagnose(bytes: &[u8], error: &serde_json::Error) -> Malformed {
    if is_too_long(error) {
        return Malformed::TooLong;
    }
    let damaged = Malformed::Damaged(error.to_string().chars().take(200).collect());
    let looks_ours = bytes.len() < 20 || has_our_head(bytes);
    match serde_json::from_slice(bytes) {
        Ok(header) => check_header(header).err().unwrap_or(damaged),
        Err(_) if !looks_ours => Malformed::other_json(),
        Err(error) if error.is_eof() => Malformed::Cut,
        Err(_) => damaged,
    }
}

fn check_header(header: Header) -> Result<(), Malformed> {
    match (header.format.as_deref(), header.version) {
        (Some(FORMAT), Some(VERSION)) => Ok(()),
        (Some(FORMAT), Some(version)) => Err(Malformed::Version(version)),
        (Some(FORMAT), None) => Err(Malformed::Damaged("it has no version".into())),
        _ => Err(Malformed::other_json()),
    }
}

/// What the file's indices of names and stacks stand for.
struct Ids {
    names: Vec<NameId>,
    stacks: Vec<StackId>,
}

fn look_up<T: Copy>(items: &[T], index: u64, what: &str) -> Result<T, Malformed> {
    let item = usize::try_from(index).ok().and_then(|index| items.get(index));
    item.copied().ok_or_else(|| Malformed::Damaged(format!("there is no {what} {index}")))
}

impl Ids {
    fn name(&self, index: u64) -> Result<NameId, Malformed> {
        look_up(&self.names, index, "name")
    }

    fn trace(&self, record: TraceRecord) -> Result<Trace, Malformed> {
        let segment = |(address, size, stream, pool, small, expandable)| {
            let lane = Lane { stream, pool };
            Segment { address, size, lane, small, expandable }
        };
        Ok(Trace {
            device: parse_device(&record.device)?,
            settings: record.settings,
            capacity: record.capacity,
            is_recovered: record.recovered,
            lacks: record.lacks,
            blocks: record
                .blocks
                .into_iter()
                .map(|row| self.block(row))
                .collect::<Result<_, _>>()?,
            segments: record.segments.into_iter().map(segment).collect(),
            events: record
                .events
                .into_iter()
                .map(|row| self.event(row))
                .collect::<Result<_, _>>()?,
            opening: record.opening,
        })
    }

    fn block(&self, row: BlockRow) -> Result<Block, Malformed> {
        let BlockRow(requested, size, address, stream, pool, kind, module, op, tensor, stack) = row;
        Ok(Block {
            requested,
            size,
            address,
            lane: Lane { stream, pool },
            kind,
            module: self.name(module.into())?,
            op: self.name(op.into())?,
            tensor: self.name(tensor.into())?,
            stack: look_up(&self.stacks, stack.into(), "stack")?,
        })
    }

    fn event(&self, (time_us, verb, operand): (u64, Verb, u64)) -> Result<Event, Malformed> {
        // An index that is too large stays too large, for the check to find.
        let index = u32::try_from(operand).unwrap_or(u32::MAX);
        let action = match verb {
            Verb::Alloc => Action::Alloc(BlockId(index)),
            Verb::Defer => Action::Defer(BlockId(index)),
            Verb::Free => Action::Free(BlockId(index)),
            Verb::Refuse => Action::Refuse(BlockId(index)),
            Verb::Reserve => Action::Reserve(SegmentId(index)),
            Verb::Release => Action::Release(SegmentId(index)),
            Verb::Reserved => Action::Reserved(operand),
            Verb::EmptyCache => Action::EmptyCache,
            Verb::Phase => Action::Phase(self.name(operand)?),
        };
        Ok(Event { time_us, action })
    }
}
