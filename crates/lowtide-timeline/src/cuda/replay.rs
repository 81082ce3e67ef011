//! Running a trace's requests through the model.

use rustc_hash::FxHashMap;

use super::adopt::Layout;
use super::allocator::DriverCall;
use super::{Allocator, DRIVER_PAGE, Deferred, Placed, Refusal, Settings, UNLIMITED};

use crate::timeline::{Action, BlockId, Peaks, Trace};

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
    layout: Option<Layout>,
    /// Whether ties go as they went in the recording, rather than to the oldest segment.
    follows_addresses: bool,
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
        script.layout = Layout::of(trace, settings);
        if !settings.expandable {
            script.choose_tie_rule();
        }
        script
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
            let Allocator { active, reserved, .. } = run.allocator;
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
    pub(super) fn ignores_spare_room(&self) -> bool {
        !self.settings.expandable && self.settings.fraction.is_none()
    }

    /// Starts from an empty allocator, into which the opening's blocks are packed.
    pub fn packed(trace: &'a Trace, settings: &Settings) -> Script<'a> {
        Script {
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

    fn run_until(&self, capacity: u64, mut stop: impl FnMut(usize, &Run) -> bool) -> Replay {
        let mut run = Run::new(self, capacity);
        run.result.finished = run.open()
            && (0..self.trace.events.len()).all(|index| run.step(index) && !stop(index, &run));
        let Allocator { peaks, retries, next_capacity, most_charged, .. } = run.allocator;
        Replay { peaks, retries, next_capacity, most_charged, ..run.result }
    }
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
        let Some(layout) = &self.script.layout else { return true };
        let allocator = &mut self.allocator;
        self.active.extend(allocator.adopt(self.script.trace, layout));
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
        self.allocator.recorded_address = block.address.filter(|_| self.script.follows_addresses);
        let placed = self.allocator.alloc(block.requested, block.lane);
        if let (Err(refusal), None) = (placed, self.result.refusal) {
            (self.result.refusal, self.result.refused_at) = (Some(refusal), Some(index));
        }
        placed.ok()
    }
}
