//! One device's blocks and events, in a form that can be thinned as a run goes on.

use lowtide_timeline::{Action, Block, Device, Labels, Trace};
use rustc_hash::FxHashMap;

use crate::events::{Events, Happening};
use crate::profile::Phase;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub block: Block,
    pub address: u64,
    pub phase: Option<Phase>,
    pub is_live: bool,
    /// Its owner has been found, so its kind is no guess.
    pub is_owned: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub device: Device,
    pub records: FxHashMap<u64, Record>,
    pub events: Events,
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

    pub fn thin_if_long(&mut self, stretch: usize) {
        for serial in self.events.thin_if_long(stretch) {
            self.records.remove(&serial);
        }
    }

    fn push(&mut self, time: u64, happening: Happening) {
        self.events.push(time, happening, self.active, self.reserved.max(self.active));
    }

    pub fn trace(&self, labels: &mut Labels) -> Trace {
        let mut trace = Trace::new(self.device);
        let mut ids = FxHashMap::default();
        let mut phases = Phases::default();
        for (index, &(time, happening)) in self.events.all().iter().enumerate() {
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
            if index + 1 == self.events.opening() {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_stays_short_and_keeps_its_peaks_its_refusal_and_its_last_level() {
        for seed in 0..10 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ledger = Ledger::new(Device::default());
            let refused_at = random.u64(..20_000);
            for serial in 0..20_000 {
                match random.u8(..10) {
                    _ if serial == refused_at => ledger.refuse(serial, serial, 77),
                    0 => ledger.reserve(serial, ledger.active + random.u64(..9000)),
                    1..4 => drop(ledger.free(serial, random.u64(..30))),
                    _ => {
                        ledger.alloc(serial, serial, random.u64(..30), Block::of(random.u64(..999)))
                    }
                }
                ledger.thin_if_long(100);
            }
            assert!(ledger.events.all().len() < 1200 && ledger.records.len() < 1200);
            let trace = ledger.trace(&mut Labels::default());
            assert_eq!(trace.peaks(), ledger.events.peaks());
            assert_eq!(trace.levels().last().unwrap().active, ledger.active);
            assert!(trace.events.iter().any(|it| matches!(it.action, Action::Refuse(_))));
            assert!(trace.events.is_sorted_by_key(|event| event.time_us));
        }
    }
}
