//! Running a trace's requests through the model.

use rustc_hash::FxHashMap;

use super::allocator::DriverCall;
use super::{Allocator, Deferred, Placed, Refusal, Settings, UNLIMITED};
use crate::ranges::Ranges;
use crate::timeline::{Action, BlockId, Peaks, Segment, Trace};

/// How a replay went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Replay {
    /// The highest levels, up to where the replay stopped.
    pub peaks: Peaks,
    /// The first request that failed.
    pub refusal: Option<Refusal>,
    /// The index of its event. None also if the opening layout itself is too large.
    pub refused_at: Option<usize>,
    /// Whether the end was reached. A request that failed in the recording too does not stop it.
    pub finished: bool,
    /// How often the whole cache was released to make room, as `num_alloc_retries`.
    pub retries: u64,
    /// No capacity from this replay's up to this one would go otherwise.
    pub(super) next_capacity: u64,
    /// The most that the driver had given at once.
    pub(super) most_charged: u64,
    pub(super) n_events: usize,
}

/// Replays `trace` under `settings` with `capacity` bytes to be had from the driver.
///
/// A request that was refused in the recording is tried, and freed at once if it is granted.
pub fn replay(trace: &Trace, settings: &Settings, capacity: u64) -> Replay {
    Script::new(trace, settings).run(capacity)
}

/// `trace` with the model's block sizes, addresses and segments.
/// If it does not fit in `capacity`, it is laid out without a limit.
pub fn lay_out(trace: &Trace, settings: &Settings, capacity: u64) -> Trace {
    let script = Script::packed(trace, settings);
    let limit = if script.run(capacity).finished { capacity } else { UNLIMITED };
    let mut out = Trace {
        settings: settings.to_string(),
        capacity: (capacity < UNLIMITED).then_some(capacity),
        blocks: trace.blocks.clone(),
        ..Trace::new(trace.device)
    };
    let mut run = Run::new(&script, limit);
    run.allocator.log = Some(Vec::new());
    for (index, event) in trace.events.iter().enumerate() {
        run.step(index);
        if event.action == Action::EmptyCache {
            out.events.push(*event);
        }
        for call in run.allocator.log.iter_mut().flat_map(|log| log.drain(..)) {
            let action = match call {
                DriverCall::Reserve(range) => Action::Reserve(out.add_segment(range)),
                DriverCall::Release(range) => Action::Release(out.add_segment(range)),
            };
            out.push(event.time_us, action);
        }
        if let Action::Alloc(id) = event.action
            && let Some(placed) = run.active.get(&id)
        {
            (out[id].address, out[id].size) = (Some(placed.address), placed.size);
        }
        use Action::{EmptyCache, Release, Reserve, Reserved};
        if !matches!(event.action, Reserve(_) | Release(_) | Reserved(_) | EmptyCache) {
            out.events.push(*event);
        }
        if index + 1 == trace.opening {
            out.end_opening();
        }
    }
    out
}

/// A trace and settings, ready to be replayed at many capacities.
pub(crate) struct Script<'a> {
    pub(super) trace: &'a Trace,
    pub(super) settings: Settings,
    /// The segments and blocks of the opening, if the replay starts from them.
    layout: Option<(Vec<Segment>, Vec<BlockId>)>,
    /// The driver's address for the segment that each block caused, if ties go by address.
    addresses: FxHashMap<BlockId, u64>,
    /// A replay that was never short of memory, if one has been run.
    pub(super) roomy: Option<Replay>,
}

impl<'a> Script<'a> {
    /// Starts from the recorded layout if the settings could have produced it.
    pub fn new(trace: &'a Trace, settings: &Settings) -> Script<'a> {
        let mut script = Script::packed(trace, settings);
        if trace.segments.is_empty()
            || !settings.lays_out_like(&Settings::recorded(&trace.settings))
        {
            return script;
        }
        let (mut ranges, mut blocks) = (Ranges::default(), Vec::new());
        for event in &trace.events[..trace.opening] {
            match event.action {
                Action::Reserve(id) => ranges.insert(trace[id]),
                Action::Release(id) => _ = ranges.remove(&trace[id]),
                Action::Alloc(id) => blocks.push(id),
                _ => {}
            }
        }
        if ranges.iter().next().is_some() {
            script.layout = Some((ranges.iter().copied().collect(), blocks));
        }
        if !settings.expandable {
            script.choose_tie_rule();
        }
        script
    }

    /// Older PyTorch breaks ties by the driver's addresses, and a file does not tell its version.
    /// So the addresses are used if they bring the replay closer to the recording.
    fn choose_tie_rule(&mut self) {
        let recorded = self.trace.peaks().reserved;
        let capacity = self.trace.capacity.unwrap_or(UNLIMITED);
        let error = |replay: &Replay| replay.peaks.reserved.abs_diff(recorded);
        let mut best = self.run(capacity);
        if error(&best) > 0 {
            self.addresses = driver_addresses(self.trace);
            match self.run(capacity) {
                by_address if error(&by_address) < error(&best) => best = by_address,
                _ => self.addresses.clear(),
            }
        }
        self.roomy = Some(best).filter(|best| {
            best.next_capacity == UNLIMITED && best.finished && self.ignores_spare_room()
        });
    }

    /// Whether the capacity matters only when the driver refuses.
    pub(super) fn ignores_spare_room(&self) -> bool {
        !self.settings.expandable && self.settings.fraction.is_none()
    }

    /// Starts from an empty allocator, into which the opening's blocks are packed.
    pub fn packed(trace: &'a Trace, settings: &Settings) -> Script<'a> {
        Script {
            trace,
            settings: settings.clone(),
            layout: None,
            addresses: FxHashMap::default(),
            roomy: None,
        }
    }

    pub fn keeps_layout(&self) -> bool {
        self.layout.is_some()
    }

    pub fn run(&self, capacity: u64) -> Replay {
        let known = self.roomy.filter(|roomy| roomy.most_charged <= capacity);
        known.unwrap_or_else(|| self.run_until(capacity, |_| false))
    }

    /// Stops at the first refusal of any kind.
    pub fn probe(&self, capacity: u64) -> Replay {
        self.run_until(capacity, |replay| replay.refusal.is_some())
    }

    fn run_until(&self, capacity: u64, stop: impl Fn(&Replay) -> bool) -> Replay {
        let mut run = Run::new(self, capacity);
        run.result.finished = run.open()
            && (0..self.trace.events.len()).all(|index| run.step(index) && !stop(&run.result));
        let Allocator { peaks, retries, next_capacity, most_charged, .. } = run.allocator;
        Replay { peaks, retries, next_capacity, most_charged, ..run.result }
    }
}

/// The address of the segment that each block's request was given in the recording.
fn driver_addresses(trace: &Trace) -> FxHashMap<BlockId, u64> {
    let pairs = trace.events[trace.opening..].windows(2);
    let caused = pairs.filter_map(|pair| match (pair[0].action, pair[1].action) {
        (Action::Reserve(segment), Action::Alloc(block)) => Some((block, trace[segment].address)),
        _ => None,
    });
    caused.collect()
}

/// One replay in progress.
struct Run<'a> {
    script: &'a Script<'a>,
    allocator: Allocator,
    active: FxHashMap<BlockId, Placed>,
    deferred: FxHashMap<BlockId, Deferred>,
    result: Replay,
}

impl<'a> Run<'a> {
    fn new(script: &'a Script<'a>, capacity: u64) -> Run<'a> {
        let allocator = Allocator::new(script.settings.clone(), capacity);
        let (active, deferred, result) = Default::default();
        Run { script, allocator, active, deferred, result }
    }

    /// Takes on the opening layout. False if what cannot be released of it is too much.
    fn open(&mut self) -> bool {
        let Some((segments, blocks)) = &self.script.layout else { return true };
        let allocator = &mut self.allocator;
        self.active.extend(allocator.adopt(self.script.trace, segments, blocks));
        let holds = |it: &mut Allocator| it.driver_has(0) && it.fraction_allows(0);
        if !holds(allocator) {
            allocator.empty_cache();
            if !holds(allocator) {
                let (active, reserved) = (allocator.active, allocator.reserved);
                self.result.refusal = Some(Refusal { active, reserved, ..Refusal::default() });
            }
        }
        self.result.refusal.is_none()
    }

    /// Replays one event. False if the program could not have gone on.
    fn step(&mut self, index: usize) -> bool {
        let trace = self.script.trace;
        self.result.n_events += 1;
        match trace.events[index].action {
            Action::Alloc(id) if index < trace.opening && self.active.contains_key(&id) => {}
            Action::Alloc(id) if trace[id].requested > 0 => {
                let Some(placed) = self.request(index, id) else { return false };
                self.active.insert(id, placed);
            }
            Action::Refuse(id) => {
                if let Some(placed) = self.request(index, id) {
                    self.allocator.free(placed);
                }
            }
            Action::Defer(id) => {
                if let Some(placed) = self.active.remove(&id) {
                    self.deferred.insert(id, self.allocator.defer(placed));
                }
            }
            Action::Free(id) => {
                if let Some(placed) = self.active.remove(&id) {
                    self.allocator.free(placed);
                } else if let Some(deferred) = self.deferred.remove(&id) {
                    self.allocator.complete(deferred);
                }
            }
            Action::EmptyCache => self.allocator.empty_cache(),
            // A private pool gives memory back only when its owner is gone.
            Action::Release(id) if trace[id].lane.pool != 0 => {
                self.allocator.retire_pool(trace[id].lane.pool);
            }
            _ => {}
        }
        if index + 1 == trace.opening {
            let Allocator { active, reserved, .. } = self.allocator;
            self.allocator.peaks = Peaks { active, reserved };
        }
        true
    }

    fn request(&mut self, index: usize, id: BlockId) -> Option<Placed> {
        let block = &self.script.trace[id];
        self.allocator.known_address = self.script.addresses.get(&id).copied();
        let placed = self.allocator.alloc(block.requested, block.lane);
        if let (Err(refusal), None) = (placed, self.result.refusal) {
            (self.result.refusal, self.result.refused_at) = (Some(refusal), Some(index));
        }
        placed.ok()
    }
}
