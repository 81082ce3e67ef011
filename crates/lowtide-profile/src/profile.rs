//! Decides whose each block is, and what kind of thing it holds.
//!
//! Blocks arrive nameless. A *claim* gives those of one op their site, and a kind that follows from
//! when they live. Where a block's owner is found later, that has the last word.

use std::collections::BTreeMap;
use std::time::Instant;

use lowtide_hooks::journal::{self, Change};
use lowtide_text::{Bytes, StepSummary, Tally};
use lowtide_timeline::{
    Block, Budgeting, Device, Kind, Labels, NameId, Peaks, RECOMPUTE, StackId, Timeline,
};

use crate::events::STRETCH;
use crate::ledger::{Ledger, Record};
use crate::models::Models;

/// Stands for all that a sampled device holds besides the blocks that are known.
const UNSEEN_ADDRESS: u64 = 1;

/// One line of an allocator's journal.
pub type Entry = journal::Entry<Device>;

/// A part of a training step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Inside a module, or building autograd's graph.
    Forward,
    /// Inside autograd's engine.
    Backward,
    /// lowtide is running a forward op again.
    Recompute,
    /// Inside `Optimizer.step`.
    Optimizer,
}

impl Phase {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Phase::Forward => "forward",
            Phase::Backward => "backward",
            Phase::Recompute => RECOMPUTE,
            Phase::Optimizer => "optimizer",
        }
    }
}

/// Where a thread is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Site {
    /// The part of the step, if it is in one.
    pub phase: Option<Phase>,
    /// Backward is running forward ops again.
    pub recomputes: bool,
    /// The innermost running module.
    pub module: NameId,
    /// The op, if known.
    pub op: NameId,
    /// The calls that lead here.
    pub stack: StackId,
}

/// What is known of a tensor from whoever holds it. Empty names change nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Owner {
    /// Its kind, if the holder tells.
    pub kind: Option<Kind>,
    /// The module that it belongs to.
    pub module: NameId,
    /// Its name, type and shape.
    pub tensor: NameId,
}

#[derive(Clone, Copy)]
struct Ticket {
    ledger: usize,
    serial: u64,
    thread: u32,
}

/// Everything that one `lowtide.profile()` has seen.
pub struct Profile {
    /// The names that sites and owners refer to.
    pub labels: Labels,
    /// The models that those names belong to.
    pub models: Models,
    /// The budgeted steps on each device.
    tallies: BTreeMap<Device, Tally>,
    /// The size of each named tensor that has been seen off its device.
    offloaded: BTreeMap<(Device, Kind, NameId), u64>,
    began: Instant,
    pub(crate) ledgers: Vec<Ledger>,
    /// In the order of their serials.
    unclaimed: Vec<Ticket>,
    /// Claimed within a backward that has not ended.
    of_backward: Vec<Ticket>,
    /// Freed since the last claim, and of no known kind.
    just_freed: Vec<Ticket>,
}

impl Default for Profile {
    fn default() -> Profile {
        Profile {
            labels: Labels::default(),
            models: Models::default(),
            tallies: BTreeMap::new(),
            offloaded: BTreeMap::new(),
            began: Instant::now(),
            ledgers: Vec::new(),
            unclaimed: Vec::new(),
            of_backward: Vec::new(),
            just_freed: Vec::new(),
        }
    }
}

impl Profile {
    /// Counts what `device` held before recording began: blocks by address and size, and a reserve.
    pub fn open(&mut self, device: Device, blocks: &[(u64, u64)], reserved: u64) {
        let index = self.ledger(device);
        let ledger = &mut self.ledgers[index];
        ledger.reserve(0, reserved);
        for &(address, bytes) in blocks {
            // Real serials count up, and never get this far.
            ledger.alloc(0, u64::MAX - ledger.events.all().len() as u64, address, Block::of(bytes));
        }
        ledger.events.end_opening();
    }

    /// Declares that all so far was there before recording began.
    pub fn end_opening(&mut self) {
        self.unclaimed.clear();
        self.ledgers.iter_mut().for_each(|ledger| ledger.events.end_opening());
    }

    /// Takes in what an allocator did.
    pub fn record(&mut self, entry: Entry) {
        let time = entry.at.saturating_duration_since(self.began).as_micros() as u64;
        let index = self.ledger(entry.device);
        let ledger = &mut self.ledgers[index];
        let ticket = |serial| Ticket { ledger: index, serial, thread: entry.thread };
        match entry.change {
            Change::Alloc { address, bytes, serial } => {
                ledger.alloc(time, serial, address, Block::of(bytes));
                self.unclaimed.push(ticket(serial));
            }
            Change::Refuse { bytes, serial } => {
                ledger.refuse(time, serial, bytes);
                self.unclaimed.push(ticket(serial));
            }
            Change::Free { address } => {
                let freed = ledger.free(time, address);
                let is_unknown = |it: &u64| ledger.records[it].block.kind == Kind::Other;
                self.just_freed.extend(freed.filter(is_unknown).map(ticket));
            }
            Change::Reserved(bytes) => ledger.reserve(time, bytes),
        }
    }

    /// Takes in what this thread has just done on a device that keeps no journal.
    pub fn note(&mut self, device: Device, change: Change) {
        self.record(Entry { at: Instant::now(), device, thread: journal::this_thread(), change });
    }

    /// Takes in such a device's own totals. One block stands for what they hold beyond the known.
    pub fn sample(&mut self, device: Device, active: u64, reserved: u64) {
        self.note(device, Change::Reserved(reserved));
        if self.active(device) == active {
            return;
        }
        let address = UNSEEN_ADDRESS;
        self.note(device, Change::Free { address });
        if let bytes @ 1.. = active.saturating_sub(self.active(device)) {
            self.note(device, Change::Alloc { address, bytes, serial: journal::new_serial() });
            let tensor = self.labels.name("seen only in the device's total");
            self.own(
                device,
                address,
                Owner { kind: Some(Kind::Other), tensor, ..Owner::default() },
            );
        }
    }

    /// Whether [`Profile::claim`] would find anything.
    pub fn has_claim(&self, thread: u32, since: u64) -> bool {
        let mut recent = self.unclaimed.iter().rev().take_while(|ticket| ticket.serial >= since);
        recent.any(|ticket| ticket.thread == thread || ticket.thread == 0)
    }

    /// Gives `site` what `thread` and kernels' workers have allocated, from the serial `since` on.
    pub fn claim(&mut self, thread: u32, since: u64, site: Site) {
        let first = self.unclaimed.partition_point(|ticket| ticket.serial < since);
        let is_ours = |ticket: &mut Ticket| ticket.thread == thread || ticket.thread == 0;
        let tickets: Vec<_> = self.unclaimed.extract_if(first.., is_ours).collect();
        self.settle(&tickets, site);
        match site.phase {
            Some(Phase::Backward) => self.of_backward.extend(tickets),
            Some(Phase::Recompute) => {}
            _ => {
                self.just_freed.clear();
                self.thin();
            }
        }
    }

    /// A budgeted step has ended, perhaps in an exception.
    pub fn note_step(&mut self, step: &StepSummary, failed: bool) {
        if let Some(device) = Device::parse(&step.device) {
            self.tallies.entry(device).or_default().add(step, failed);
        }
    }

    /// Whether steps ran under a budget on `device`, and none failed.
    pub(crate) fn has_finished_steps(&self, device: Device) -> bool {
        self.tallies.get(&device).is_some_and(Tally::have_all_finished)
    }

    /// The tensor that `owner` names has its `bytes` in host memory or on disk.
    pub fn note_offloaded(&mut self, device: Device, owner: Owner, bytes: u64) {
        self.offloaded.insert((device, owner.kind.unwrap_or(Kind::Other), owner.tensor), bytes);
    }

    /// A figure for each kind of tensor that has been seen off `device`.
    fn offloaded_kinds(&self, device: Device) -> impl Iterator<Item = (String, String)> {
        let titles = [
            (Kind::Optimizer, "optimizer state"),
            (Kind::Gradients, "gradients"),
            (Kind::Weights, "weights"),
        ];
        titles.into_iter().filter_map(move |(kind, title)| {
            let own = self.offloaded.iter().filter(|(key, _)| (key.0, key.1) == (device, kind));
            let (count, bytes) = own.fold((0, 0), |sum, (_, bytes)| (sum.0 + 1, sum.1 + bytes));
            let text =
                format!("{} in {count} tensor{}", Bytes(bytes), if count == 1 { "" } else { "s" });
            (count > 0).then(|| (format!("offloaded {title}"), text))
        })
    }

    /// A backward, called at `site`, has ended. What it made and left alive is gradients.
    pub fn end_backward(&mut self, site: Site) {
        let mut tickets = std::mem::take(&mut self.unclaimed);
        self.settle(&tickets, site);
        tickets.append(&mut self.of_backward);
        for ticket in tickets {
            self.edit(ticket, |record| {
                if record.is_live && !record.is_owned {
                    record.block.kind = Kind::Gradients;
                }
                // The engine's own threads have no Python stack.
                if record.block.stack == StackId::default() {
                    record.block.stack = site.stack;
                }
            });
        }
        // Whatever backward frees was saved for it.
        for ticket in std::mem::take(&mut self.just_freed) {
            self.edit(ticket, |record| {
                if record.block.kind == Kind::Other {
                    record.block.kind = Kind::Activations;
                }
            });
        }
        self.thin();
    }

    /// Whether the block at `address` is counted, and has no owner yet.
    pub fn lacks_owner(&mut self, device: Device, address: u64) -> bool {
        self.live_at(device, address).is_some_and(|record| !record.is_owned)
    }

    /// Names the block at `address`, unless an earlier owner has.
    pub fn own(&mut self, device: Device, address: u64, owner: Owner) {
        let Some(record) = self.live_at(device, address).filter(|it| !it.is_owned) else { return };
        let block = &mut record.block;
        record.is_owned = owner.kind.is_some();
        block.kind = owner.kind.unwrap_or(block.kind);
        for (name, new) in [(&mut block.module, owner.module), (&mut block.tensor, owner.tensor)] {
            if new != NameId::default() {
                *name = new;
            }
        }
    }

    /// The block at `from` is now known by the address `to`.
    pub(crate) fn relocate(&mut self, device: Device, from: u64, to: u64) {
        let index = self.ledger(device);
        self.ledgers[index].relocate(from, to);
    }

    /// The bytes counted on `device` now.
    fn active(&self, device: Device) -> u64 {
        self.ledgers.iter().find(|ledger| ledger.device == device).map_or(0, |it| it.active)
    }

    /// The highest levels on `device`.
    pub fn peaks(&self, device: Device) -> Peaks {
        let ledger = self.ledgers.iter().find(|ledger| ledger.device == device);
        ledger.map(|ledger| ledger.events.peaks()).unwrap_or_default()
    }

    /// The history so far.
    pub fn timeline(&self) -> Timeline {
        let mut timeline = Timeline { labels: self.labels.clone(), ..Timeline::default() };
        let records = self.ledgers.iter().flat_map(|ledger| ledger.records.values());
        self.models.settle(&mut timeline.labels, &records.map(|it| it.block.module).collect());
        let busiest = self.tallies.iter().max_by_key(|(_, tally)| tally.steps());
        timeline.budget = busiest.map(|(&device, tally)| Budgeting {
            device,
            steps: tally.steps(),
            figures: tally.figures().into_iter().chain(self.offloaded_kinds(device)).collect(),
            marks: tally.marks(),
            tiled: tally.tiled(),
        });
        for ledger in &self.ledgers {
            timeline.traces.push(ledger.trace(&mut timeline.labels));
            if let (events @ 1.., micros) = ledger.events.left_out() {
                timeline.notes.push(format!(
                    "This run was long, so {events} events ({:.0} s) on {} are left out. The \
                     start, the peaks and the end are exact; totals cover only what is shown.",
                    micros as f64 / 1e6,
                    ledger.device
                ));
            }
        }
        timeline
    }

    fn settle(&mut self, tickets: &[Ticket], site: Site) {
        let lasting = match site.phase {
            None => Kind::Other,
            Some(Phase::Forward | Phase::Recompute) => Kind::Activations,
            Some(Phase::Backward) if site.recomputes => Kind::Activations,
            Some(Phase::Backward | Phase::Optimizer) => Kind::Scratch,
        };
        for &ticket in tickets {
            self.edit(ticket, |record| {
                (record.phase, record.block.stack) = (site.phase, site.stack);
                record.block.op = site.op;
                if !record.is_owned {
                    record.block.kind = if record.is_live { lasting } else { Kind::Scratch };
                    record.block.module = site.module;
                }
            });
        }
    }

    fn thin(&mut self) {
        self.ledgers.iter_mut().for_each(|ledger| ledger.thin_if_long(STRETCH));
        // Threads that never come back to Python, and backwards that never end, leave these.
        for tickets in [&mut self.unclaimed, &mut self.of_backward] {
            if tickets.len() > 10 * STRETCH {
                tickets.drain(..5 * STRETCH);
            }
        }
    }

    fn edit(&mut self, ticket: Ticket, work: impl FnOnce(&mut Record)) {
        self.ledgers[ticket.ledger].records.get_mut(&ticket.serial).map(work);
    }

    fn live_at(&mut self, device: Device, address: u64) -> Option<&mut Record> {
        self.ledgers.iter_mut().find(|ledger| ledger.device == device)?.live_at(address)
    }

    fn ledger(&mut self, device: Device) -> usize {
        self.ledgers.iter().position(|ledger| ledger.device == device).unwrap_or_else(|| {
            self.ledgers.push(Ledger::new(device));
            self.ledgers.len() - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CPU: Device = Device { kind: lowtide_timeline::DeviceKind::Cpu, index: 0 };
    const MAIN: u32 = 1;
    const ENGINE: u32 = 2;

    /// A block's address and serial are its size.
    fn act(profile: &mut Profile, thread: u32, changes: &[i64]) {
        for &size in changes {
            let (address, bytes) = (size.unsigned_abs(), size.unsigned_abs());
            let change = match size {
                ..0 => Change::Free { address },
                _ => Change::Alloc { address, bytes, serial: bytes },
            };
            profile.record(Entry { at: Instant::now(), device: CPU, thread, change });
        }
    }

    fn during(phase: Phase) -> Site {
        Site { phase: Some(phase), ..Site::default() }
    }

    #[test]
    fn kinds_follow_from_when_blocks_live_unless_their_owner_is_known() {
        let mut profile = Profile::default();
        act(&mut profile, MAIN, &[1, 2, 3]);
        profile.claim(MAIN, 0, Site::default());
        profile.own(CPU, 1, Owner { kind: Some(Kind::Weights), ..Owner::default() });
        act(&mut profile, MAIN, &[4]);
        act(&mut profile, 0, &[5, -5]);
        profile.claim(MAIN, 0, during(Phase::Forward));
        act(&mut profile, ENGINE, &[6, 7]);
        profile.claim(ENGINE, 7, Site { recomputes: true, ..during(Phase::Backward) });
        act(&mut profile, ENGINE, &[8, -7, -6, -4, -2]);
        profile.end_backward(during(Phase::Backward));

        let blocks = &profile.timeline().traces[0].blocks;
        let kinds: Vec<_> = blocks.iter().map(|block| block.kind.name()).collect();
        let expected =
            "weights activations other activations scratch scratch activations gradients";
        assert_eq!(kinds.join(" "), expected);
    }

    #[test]
    fn a_sampled_total_counts_known_blocks_once() {
        let mut profile = Profile::default();
        act(&mut profile, MAIN, &[1 << 40]);
        for unseen in [50, 20, 0] {
            profile.sample(CPU, (1 << 40) + unseen, 0);
            assert_eq!(profile.active(CPU), (1 << 40) + unseen);
        }
    }

    #[test]
    fn a_thread_does_not_claim_what_another_allocated() {
        let mut profile = Profile::default();
        act(&mut profile, ENGINE, &[1]);
        assert!(!profile.has_claim(MAIN, 0));
        profile.claim(MAIN, 0, during(Phase::Forward));
        assert!(profile.has_claim(ENGINE, 1) && !profile.has_claim(ENGINE, 2));
    }
}
