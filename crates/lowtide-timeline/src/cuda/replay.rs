//! Running a trace's requests through the model, and finding the least capacity that serves them.

use rustc_hash::FxHashMap;

use super::adopt::Layout;
use super::driver::{DriverCall, Totals};
use super::{Allocator, DRIVER_PAGE, Deferred, Placed, Refusal, Settings, UNLIMITED};
use crate::trace::{Action, BlockId, Peaks, Trace};

/// After replaying this many events in all, the search goes on by halving.
const EXACT_EFFORT: usize = 2_000_000;
/// After this many, it stops as soon as it is within 1%.
const FULL_EFFORT: usize = 3_500_000;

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
    next_capacity: u64,
    /// The most that the driver had given at once.
    most_charged: u64,
    n_events: usize,
}

/// Replays `trace` under `settings` with `capacity` bytes to be had from the driver.
///
/// A request that was refused in the recording is tried, and freed at once if it is granted.
pub fn replay(trace: &Trace, settings: &Settings, capacity: u64) -> Replay {
    Workload::new(trace, settings).run(capacity)
}

/// The smallest capacity, in steps of 2 MiB, at which no request of `trace` is refused.
///
/// For a very long trace it is a capacity that works, within 1% of one that does not.
pub fn smallest_capacity(trace: &Trace, settings: &Settings) -> u64 {
    Workload::new(trace, settings).smallest_capacity(None).0
}

/// `trace` with the model's block sizes, addresses and segments.
/// If it does not fit in `capacity`, it is laid out without a limit.
pub fn lay_out(trace: &Trace, settings: &Settings, capacity: u64) -> Trace {
    let workload = Workload::packed(trace, settings);
    let limit = if workload.run(capacity).finished { capacity } else { UNLIMITED };
    let mut out = Trace {
        settings: settings.to_string(),
        capacity: (capacity < UNLIMITED).then_some(capacity),
        blocks: trace.blocks.clone(),
        ..Trace::new(trace.device)
    };
    let mut run = Run::new(&workload, limit);
    run.allocator.driver().take_log();
    for (index, event) in trace.events.iter().enumerate() {
        run.step(index);
        if event.action == Action::EmptyCache {
            out.events.push(*event);
        }
        for call in run.allocator.driver().take_log() {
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
pub(crate) struct Workload<'a> {
    trace: &'a Trace,
    settings: Settings,
    /// The segments and blocks of the opening, if the replay starts from them.
    layout: Option<Layout>,
    /// Whether ties go as they went in the recording, rather than to the oldest segment.
    follows_addresses: bool,
    /// A replay that was never short of memory, if one has been run.
    roomy: Option<Replay>,
}

impl<'a> Workload<'a> {
    /// Starts from the recorded layout if the settings could have produced it.
    pub fn new(trace: &'a Trace, settings: &Settings) -> Workload<'a> {
        let mut workload = Workload::packed(trace, settings);
        if trace.segments.is_empty()
            || !settings.lays_out_like(&Settings::recorded(&trace.settings))
        {
            return workload;
        }
        workload.layout = Layout::of(trace, settings);
        if !settings.expandable {
            workload.choose_tie_rule();
        }
        workload
    }

    /// Older PyTorch breaks ties by the driver's addresses, and no file tells its version, or the
    /// age of the opening's segments. So if age does not repeat the recording, it is followed.
    fn choose_tie_rule(&mut self) {
        let trace = self.trace;
        // Whatever the driver refused in the recording, it refuses at the peak too.
        let peak = || trace.peaks().reserved.next_multiple_of(DRIVER_PAGE);
        let capacity = trace.capacity.or_else(|| self.ignores_spare_room().then(peak));
        let mut levels = trace.levels();
        let replay = self.run_until(capacity.unwrap_or(UNLIMITED), |index, run| {
            let (active, reserved) = (run.allocator.active(), run.allocator.reserved());
            let differs =
                levels.next().is_some_and(|it| (it.active, it.reserved) != (active, reserved));
            differs
                && index >= trace.opening
                && matches!(trace.events[index].action, Action::Alloc(_))
        });
        self.follows_addresses = !replay.finished;
        let never_short = replay.finished && replay.next_capacity == UNLIMITED;
        self.roomy = (never_short && self.ignores_spare_room()).then_some(replay);
    }

    /// Whether the capacity matters only when the driver refuses.
    fn ignores_spare_room(&self) -> bool {
        !self.settings.expandable && self.settings.fraction.is_none()
    }

    /// Starts from an empty allocator, into which the opening's blocks are packed.
    pub fn packed(trace: &'a Trace, settings: &Settings) -> Workload<'a> {
        Workload {
            trace,
            settings: settings.clone(),
            layout: None,
            follows_addresses: false,
            roomy: None,
        }
    }

    pub fn keeps_layout(&self) -> bool {
        self.layout.is_some()
    }

    pub fn run(&self, capacity: u64) -> Replay {
        let known = self.roomy.filter(|roomy| roomy.most_charged <= capacity);
        known.unwrap_or_else(|| self.run_until(capacity, |_, _| false))
    }

    /// Stops at the first refusal of any kind.
    pub fn probe(&self, capacity: u64) -> Replay {
        self.run_until(capacity, |_, run| run.result.refusal.is_some())
    }

    /// The capacity and its replay. `enough` is such a pair that is known to work.
    ///
    /// More room does not always help: a cache released at another moment leaves another layout.
    /// So capacities are tried in rising order. A failed replay tells the next that would go
    /// otherwise.
    pub fn smallest_capacity(&self, enough: Option<(u64, Replay)>) -> (u64, Replay) {
        let tighten = |(capacity, replay): (u64, Replay)| {
            let used = if self.ignores_spare_room() { replay.most_charged } else { capacity };
            (used.min(capacity), replay)
        };
        let mut best = enough.or(self.roomy.map(|replay| (UNLIMITED, replay))).map(tighten);
        let mut low = self.floor();
        let (mut effort, mut stride) = (0, low / 400);
        while low < best.map_or(UNLIMITED, |(high, _)| high) {
            let room = best.map_or(UNLIMITED, |(high, _)| high) - low;
            if effort > FULL_EFFORT && room < low / 100 {
                break;
            }
            let mut capacity = low;
            if effort > EXACT_EFFORT {
                // The answer mostly lies just above, where halving alone would come last.
                stride = (stride * 3).max(DRIVER_PAGE).min(room / 2);
                capacity += stride / DRIVER_PAGE * DRIVER_PAGE;
            }
            let replay = self.probe(capacity);
            effort += replay.n_events + self.trace.opening + 1;
            if replay.finished {
                best = Some(tighten((capacity, replay)));
            } else if self.settings.active_gc_threshold().is_some() {
                // The collector's goal moves with the capacity.
                low = capacity + DRIVER_PAGE;
            } else {
                low = replay.next_capacity.max(capacity + 1).next_multiple_of(DRIVER_PAGE);
            }
        }
        best.unwrap_or_else(|| (UNLIMITED, self.run(UNLIMITED)))
    }

    /// No capacity below the peak of the rounded requests can work.
    pub fn floor(&self) -> u64 {
        let trace = self.trace;
        let mut counted = vec![0; trace.blocks.len()];
        let (mut level, mut peak) = (0u64, 0);
        for (index, event) in trace.events.iter().enumerate() {
            let mut refused = 0;
            match event.action {
                Action::Alloc(id) if trace[id].requested > 0 => {
                    let rounded = self.settings.round(trace[id].requested);
                    let adopted = index < trace.opening && self.keeps_layout();
                    counted[id.0 as usize] = if adopted { trace[id].size } else { rounded };
                    level += counted[id.0 as usize];
                }
                Action::Refuse(id) => refused = self.settings.round(trace[id].requested),
                Action::Defer(id) | Action::Free(id) => {
                    level -= std::mem::take(&mut counted[id.0 as usize]);
                }
                _ => {}
            }
            if index >= trace.first_moment() {
                peak = peak.max(level + refused);
            }
        }
        let least = (peak as f64 / self.settings.fraction.unwrap_or(1.0)) as u64;
        least.min(UNLIMITED).next_multiple_of(DRIVER_PAGE)
    }

    fn run_until(&self, capacity: u64, mut stop: impl FnMut(usize, &Run) -> bool) -> Replay {
        let mut run = Run::new(self, capacity);
        run.result.finished = run.open()
            && (0..self.trace.events.len()).all(|index| run.step(index) && !stop(index, &run));
        let (peaks, retries) = (run.allocator.peaks(), run.allocator.retries());
        let Totals { next_capacity, most_charged, .. } = run.allocator.driver().totals();
        Replay { peaks, retries, next_capacity, most_charged, ..run.result }
    }
}

/// One replay in progress.
struct Run<'a> {
    workload: &'a Workload<'a>,
    allocator: Allocator,
    active: FxHashMap<BlockId, Placed>,
    deferred: FxHashMap<BlockId, Deferred>,
    result: Replay,
}

impl<'a> Run<'a> {
    fn new(workload: &'a Workload<'a>, capacity: u64) -> Run<'a> {
        let allocator = Allocator::new(workload.settings.clone(), capacity);
        let (active, deferred, result) = Default::default();
        Run { workload, allocator, active, deferred, result }
    }

    /// Takes on the opening layout. False if what cannot be released of it is too much.
    fn open(&mut self) -> bool {
        let Some(layout) = &self.workload.layout else { return true };
        let allocator = &mut self.allocator;
        self.active.extend(allocator.adopt(self.workload.trace, layout));
        let holds = |it: &mut Allocator| it.driver().has(0) && it.driver().fraction_allows(0);
        if !holds(allocator) {
            allocator.empty_cache();
            if !holds(allocator) {
                let (active, reserved) = (allocator.active(), allocator.reserved());
                self.result.refusal = Some(Refusal { active, reserved, ..Refusal::default() });
            }
        }
        self.result.refusal.is_none()
    }

    /// Replays one event. False if the program could not have gone on.
    fn step(&mut self, index: usize) -> bool {
        let trace = self.workload.trace;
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
            self.allocator.reset_peaks();
        }
        true
    }

    fn request(&mut self, index: usize, id: BlockId) -> Option<Placed> {
        let block = &self.workload.trace[id];
        self.allocator.driver().follow(block.address.filter(|_| self.workload.follows_addresses));
        let placed = self.allocator.alloc(block.requested, block.lane);
        if let (Err(refusal), None) = (placed, self.result.refusal) {
            (self.result.refusal, self.result.refused_at) = (Some(refusal), Some(index));
        }
        placed.ok()
    }
}
