//! One device's blocks and events, in a form that can be thinned as a run goes on.

use lowtide_timeline::{Action, Block, Device, Labels, Peaks, Trace};
use rustc_hash::FxHashMap;

use crate::profile::Phase;

/// Blocks are known by their serials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Happening {
    Alloc(u64),
    Free(u64),
    Refuse(u64),
    Reserved(u64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub block: Block,
    pub address: u64,
    pub phase: Option<Phase>,
    pub is_live: bool,
    /// Its owner has been found, so its kind is no guess.
    pub is_owned: bool,
}

/// The places in the events that thinning must spare.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Landmarks {
    pub opening: usize,
    pub active: usize,
    pub reserved: usize,
    pub refusal: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub device: Device,
    pub records: FxHashMap<u64, Record>,
    /// With their times in microseconds.
    pub events: Vec<(u64, Happening)>,
    pub landmarks: Landmarks,
    pub peaks: Peaks,
    /// The events, and the microseconds, that thinning has removed.
    pub left_out: (u64, u64),
    /// How many events the last thinning left.
    pub thinned_to: usize,
    pub active: u64,
    reserved: u64,
    live: FxHashMap<u64, u64>,
}

impl Ledger {
    pub fn new(device: Device) -> Ledger {
        Ledger { device, ..Ledger::default() }
    }

    pub fn alloc(&mut self, time: u64, serial: u64, address: u64, block: Block) {
        // A block that was only adopted may have gone without a word.
        self.free(time, address);
        self.live.insert(address, serial);
        let record = Record { block, address, phase: None, is_live: true, is_owned: false };
        self.records.insert(serial, record);
        self.active += block.size;
        self.push(time, Happening::Alloc(serial));
    }

    /// Returns the block's serial, unless it was never counted.
    pub fn free(&mut self, time: u64, address: u64) -> Option<u64> {
        let serial = self.live.remove(&address)?;
        let record = self.records.get_mut(&serial)?;
        record.is_live = false;
        self.active -= record.block.size;
        self.push(time, Happening::Free(serial));
        Some(serial)
    }

    pub fn refuse(&mut self, time: u64, serial: u64, bytes: u64) {
        let block = Block::of(bytes);
        let record = Record { block, address: 0, phase: None, is_live: false, is_owned: false };
        self.records.insert(serial, record);
        self.landmarks.refusal = self.events.len();
        self.push(time, Happening::Refuse(serial));
    }

    pub fn reserve(&mut self, time: u64, bytes: u64) {
        if std::mem::replace(&mut self.reserved, bytes) != bytes {
            self.push(time, Happening::Reserved(bytes));
        }
    }

    pub fn relocate(&mut self, from: u64, to: u64) {
        if let Some(serial) = self.live.remove(&from) {
            self.live.insert(to, serial);
        }
    }

    pub fn live_at(&mut self, address: u64) -> Option<&mut Record> {
        self.records.get_mut(self.live.get(&address)?)
    }

    fn push(&mut self, time: u64, happening: Happening) {
        if self.active > self.peaks.active {
            (self.peaks.active, self.landmarks.active) = (self.active, self.events.len());
        }
        let reserved = self.reserved.max(self.active);
        if reserved > self.peaks.reserved {
            (self.peaks.reserved, self.landmarks.reserved) = (reserved, self.events.len());
        }
        let earliest = self.events.last().map_or(0, |&(time, _)| time);
        self.events.push((time.saturating_sub(self.left_out.1).max(earliest), happening));
    }

    pub fn trace(&self, labels: &mut Labels) -> Trace {
        let mut trace = Trace::new(self.device);
        let mut ids = FxHashMap::default();
        let mut phases = Phases::default();
        for (index, &(time, happening)) in self.events.iter().enumerate() {
            match happening {
                Happening::Alloc(serial) | Happening::Refuse(serial) => {
                    let record = &self.records[&serial];
                    phases.enter(record.phase, time, &mut trace, labels);
                    let id = trace.add_block(record.block);
                    ids.insert(serial, id);
                    let is_alloc = happening == Happening::Alloc(serial);
                    trace.push(time, if is_alloc { Action::Alloc(id) } else { Action::Refuse(id) });
                }
                Happening::Free(serial) => ids
                    .remove(&serial)
                    .into_iter()
                    .for_each(|id| trace.push(time, Action::Free(id))),
                Happening::Reserved(bytes) => trace.push(time, Action::Reserved(bytes)),
            }
            if index + 1 == self.landmarks.opening {
                trace.end_opening();
            }
        }
        trace
    }
}

/// Writes an event each time that the phase changes.
#[derive(Default)]
pub(crate) struct Phases(Option<Phase>);

impl Phases {
    pub fn enter(
        &mut self,
        phase: Option<Phase>,
        time: u64,
        trace: &mut Trace,
        names: &mut Labels,
    ) {
        if std::mem::replace(&mut self.0, phase) != phase {
            trace.push(time, Action::Phase(names.name(phase.map_or("", Phase::name))));
        }
    }
}
