//! `export_chrome_trace`: an event for each allocation and free, with the allocator's totals.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;

use super::spans::Spans;
use super::take_likeliest;
use crate::file::{MAX_SIZE, Malformed};
use crate::labels::Labels;
use crate::roles::{self, Role};
use crate::timeline::{Origin, Timeline};
use crate::trace::{Action, Block, BlockId, Device, DeviceKind, Lack, Trace};

const MEMORY: &str = "[memory]";
const OUT_OF_MEMORY: &str = "[OutOfMemory]";

const ON_CPU: &str = "On the CPU, torch.profiler does not count tensors that were made before it \
    started, such as the weights.";
const NO_LAYOUT: &str = "This trace does not hold the allocator's segments, and what was allocated \
    before it started counts as one block. A snapshot tells more about fragmentation.";
const LINES: &str = "Where torch.profiler does not tell the line of a call, the line shown is the \
    first of its function.";
const OTHER_DEVICES: &str = "Devices other than the CPU, CUDA and MPS are left out.";

/// One entry of `traceEvents`. Times are microseconds.
#[derive(Deserialize)]
pub(super) struct Record<'a> {
    /// Every event has it, so a list of other objects is refused at its first.
    #[serde(borrow)]
    ph: Cow<'a, str>,
    #[serde(borrow, default)]
    pub cat: Cow<'a, str>,
    #[serde(borrow, default)]
    pub name: Cow<'a, str>,
    #[serde(default)]
    pid: Id,
    #[serde(default)]
    tid: Id,
    #[serde(default)]
    pub ts: f64,
    #[serde(default)]
    pub dur: f64,
    #[serde(borrow, default)]
    pub args: Arguments<'a>,
}

#[derive(Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(untagged)]
enum Id {
    #[default]
    None,
    Number(i64),
    Name(Box<str>),
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Arguments<'a> {
    /// Negative for a free.
    #[serde(rename = "Bytes")]
    bytes: Option<i64>,
    #[serde(rename = "Addr")]
    address: Option<i128>,
    #[serde(rename = "Device Type")]
    device_type: i64,
    #[serde(rename = "Device Id")]
    device_index: i64,
    #[serde(rename = "Total Allocated")]
    allocated: Option<u64>,
    #[serde(rename = "Total Reserved")]
    reserved: u64,
    #[serde(rename = "Sequence number")]
    pub sequence: Option<i64>,
    #[serde(rename = "CallFrom", borrow)]
    pub caller: Cow<'a, str>,
}

/// A memory event, with the totals after it.
struct Change {
    time_us: u64,
    verb: Verb,
    address: i128,
    block: Block,
    role: Role,
    allocated: u64,
    reserved: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Alloc,
    Free,
    Refuse,
}

pub(super) fn read(records: Vec<Record>) -> Result<Timeline, Malformed> {
    let is_memory = |record: &&Record| matches!(&*record.name, MEMORY | OUT_OF_MEMORY);
    let mut events: Vec<_> = records.iter().filter(is_memory).collect();
    events.sort_by(|a, b| a.ts.total_cmp(&b.ts));
    let began = events.first().ok_or(Malformed::NoMemoryEvents)?.ts;
    let mut threads = FxHashMap::<_, Vec<_>>::default();
    for record in records.iter().filter(|record| record.ph == "X") {
        threads.entry((&record.pid, &record.tid)).or_default().push(record);
    }
    let mut threads: FxHashMap<_, _> =
        threads.into_iter().map(|(thread, spans)| (thread, Spans::new(spans))).collect();

    let (mut labels, mut devices) = (Labels::default(), BTreeMap::<_, Vec<_>>::new());
    for event in events {
        let mut change = Change::read(event, began)?;
        if change.verb != Verb::Free {
            let spans = threads.entry((&event.pid, &event.tid)).or_default();
            change.role = spans.label(&mut change.block, event.ts, &mut labels);
        }
        devices.entry(device_of(&event.args)).or_default().push(change);
    }
    let is_cpu = |device: &Device| device.kind == DeviceKind::Cpu;
    let notes = [
        (devices.keys().flatten().any(is_cpu), ON_CPU),
        (!devices.keys().flatten().all(is_cpu), NO_LAYOUT),
        (records.iter().any(|record| record.cat == "python_function"), LINES),
        (devices.contains_key(&None), OTHER_DEVICES),
    ];
    let notes = notes.iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_string());
    let notes = notes.collect();
    let traces =
        devices.iter().filter_map(|(it, changes)| Some(trace((*it)?, changes, &mut labels)));
    let traces = traces.collect();
    Ok(Timeline { origin: Origin::Profiler, notes, labels, traces, budget: None })
}

/// The numbers are those of `c10::DeviceType`.
fn device_of(arguments: &Arguments) -> Option<Device> {
    let index = u32::try_from(arguments.device_index).unwrap_or(0);
    match arguments.device_type {
        0 => Some(Device::default()),
        1 | 6 => Some(Device { kind: DeviceKind::Cuda, index }),
        13 => Some(Device { kind: DeviceKind::Mps, index: 0 }),
        _ => None,
    }
}

impl Change {
    fn read(event: &Record, began: f64) -> Result<Change, Malformed> {
        let lacks = |key| Malformed::Damaged(format!("a memory event has no valid {key}"));
        let bytes = event.args.bytes.ok_or_else(|| lacks("Bytes"))?;
        let (verb, address) = match bytes {
            _ if event.name == OUT_OF_MEMORY => (Verb::Refuse, Some(0)),
            ..0 => (Verb::Free, event.args.address),
            _ => (Verb::Alloc, event.args.address),
        };
        let allocated = event.args.allocated.filter(|&total| total <= MAX_SIZE);
        Ok(Change {
            time_us: (event.ts - began) as u64,
            verb,
            address: address.ok_or_else(|| lacks("Addr"))?,
            block: Block::of(bytes.unsigned_abs().min(MAX_SIZE)),
            role: Role::Unknown,
            allocated: allocated.ok_or_else(|| lacks("Total Allocated"))?,
            reserved: event.args.reserved,
        })
    }

    fn allocated_before(&self) -> u64 {
        match self.verb {
            Verb::Alloc => self.allocated.saturating_sub(self.block.size),
            Verb::Free => self.allocated + self.block.size,
            Verb::Refuse => self.allocated,
        }
    }
}

fn trace(device: Device, changes: &[Change], labels: &mut Labels) -> Trace {
    let tensor = labels.name("seen only in the device's total");
    let lacks = (device.kind == DeviceKind::Cpu).then_some(Lack::OlderBlocks);
    let mut ledger = Ledger {
        trace: Trace { lacks, ..Trace::new(device) },
        template: Block { tensor, ..Block::default() },
        ..Ledger::default()
    };
    // A block whose first event is its free was there from the start.
    let (mut seen, at_start) = (FxHashSet::default(), changes[0].allocated_before());
    for change in changes.iter().filter(|it| seen.insert(it.address) && it.verb == Verb::Free) {
        if ledger.known + change.block.size <= at_start {
            ledger.alloc(0, change);
        }
    }
    ledger.reconcile(0, at_start);
    ledger.trace.end_opening();

    let (mut roles, mut reserved) = (FxHashMap::default(), 0);
    for change @ &Change { time_us, .. } in changes {
        if std::mem::replace(&mut reserved, change.reserved) != change.reserved {
            ledger.trace.push(time_us, Action::Reserved(reserved));
        }
        if change.verb != Verb::Refuse {
            ledger.free(time_us, change.address);
        }
        let before =
            if change.verb == Verb::Free { change.allocated } else { change.allocated_before() };
        ledger.reconcile(time_us, before);
        let id = match change.verb {
            Verb::Free => continue,
            Verb::Alloc => ledger.alloc(time_us, change),
            Verb::Refuse => {
                let id = ledger.trace.add_block(change.block);
                ledger.trace.push(time_us, Action::Refuse(id));
                id
            }
        };
        roles.insert(id, change.role);
    }
    let role_of = |id| roles.get(&id).copied().unwrap_or(Role::Unknown);
    roles::infer(&mut ledger.trace, role_of, labels);
    ledger.trace
}

/// The profiler misses what older code and other threads do, so the totals have the last word.
#[derive(Default)]
struct Ledger {
    trace: Trace,
    live: FxHashMap<i128, BlockId>,
    /// The same blocks by size, less those whose frees were missed.
    sizes: BTreeSet<(u64, BlockId)>,
    known: u64,
    /// Stands for what the totals hold beyond the known blocks.
    unseen: Option<BlockId>,
    template: Block,
}

impl Ledger {
    fn alloc(&mut self, time_us: u64, change: &Change) -> BlockId {
        let id = self.trace.alloc(time_us, change.block);
        self.live.insert(change.address, id);
        self.sizes.insert((change.block.size, id));
        self.known += change.block.size;
        id
    }

    fn free(&mut self, time_us: u64, address: i128) {
        if let Some(id) = self.live.remove(&address)
            && self.sizes.remove(&(self.trace[id].size, id))
        {
            self.end(time_us, id);
        }
    }

    fn end(&mut self, time_us: u64, id: BlockId) {
        self.known -= self.trace[id].size;
        self.trace.push(time_us, Action::Free(id));
    }

    fn reconcile(&mut self, time_us: u64, total: u64) {
        while let excess @ 1.. = self.known.saturating_sub(total)
            && let Some(id) = take_likeliest(&mut self.sizes, excess)
        {
            self.end(time_us, id);
        }
        let size = total.saturating_sub(self.known);
        if size == self.unseen.map_or(0, |id| self.trace[id].size) {
            return;
        }
        if let Some(id) = self.unseen {
            self.trace.push(time_us, Action::Free(id));
        }
        let block = Block { requested: size, size, ..self.template };
        self.unseen = (size > 0).then(|| self.trace.alloc(time_us, block));
    }
}
