//! Joins events into blocks' lives, and finds what was there before the first event.

use rustc_hash::FxHashMap;

use super::records::{BlockRecord, EventRecord, TorchAction};
use super::stacks::Site;
use crate::cuda::{DRIVER_PAGE, Settings};
use crate::ranges::Ranges;
use crate::trace::{Action, Block, BlockId, Device, Event, Lane, Segment, SegmentId, Trace};

/// A trace whose blocks still have their requested sizes, and no labels.
pub(super) struct Draft {
    pub trace: Trace,
    pub settings: Settings,
    /// Of each block.
    pub facts: Vec<BlockFacts>,
    /// Of each segment that the recorded events name.
    pub segment_sites: Vec<Site>,
    /// False if events contradict each other or the final state.
    pub complete: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct BlockFacts {
    pub site: Site,
    /// Whether the final state gave its size.
    pub exact: bool,
    deferred: bool,
}

/// Takes one device's events in order, then its final segments.
#[derive(Default)]
pub(super) struct History {
    trace: Trace,
    facts: Vec<BlockFacts>,
    segment_sites: Vec<Site>,
    live: FxHashMap<u64, BlockId>,
    /// Blocks older than the first event.
    older: Vec<BlockId>,
    /// Those of them that already waited for another stream.
    older_pending: Vec<BlockId>,
    /// Those of them whose first event is the completion of their free.
    older_completed: Vec<BlockId>,
    /// Whether `free_requested` was seen to be left out.
    skips_requests: bool,
    /// Whether there was any `free_completed`.
    has_completions: bool,
    /// What the device had free at the last refusal, and that event's index.
    last_refusal: Option<(u64, usize)>,
    last_segments: Ranges,
    first_time: Option<u64>,
    contradicted: bool,
}

impl History {
    pub fn new(device: Device) -> History {
        History { trace: Trace::new(device), ..History::default() }
    }

    pub fn add(&mut self, record: EventRecord) {
        let EventRecord { verb, address, size, lane, site, .. } = record;
        let time = self.time(record.time_us);
        let action = match verb {
            TorchAction::Remark => return,
            TorchAction::Alloc => {
                let id = self.add_block(Some(address), size, lane, site);
                if let Some(unfreed) = self.live.insert(address, id) {
                    self.contradicted |=
                        self.has_completions || !self.facts[unfreed.0 as usize].deferred;
                    self.trace.push(time, Action::Free(unfreed));
                }
                Action::Alloc(id)
            }
            TorchAction::FreeRequested => {
                let id =
                    self.live.get(&address).copied().unwrap_or_else(|| self.add_older(&record));
                self.live.insert(address, id);
                if std::mem::replace(&mut self.facts[id.0 as usize].deferred, true) {
                    self.contradicted = true;
                    return;
                }
                Action::Defer(id)
            }
            TorchAction::FreeCompleted => {
                self.has_completions = true;
                let known = self.live.remove(&address);
                self.skips_requests |= known.is_some_and(|id| !self.facts[id.0 as usize].deferred);
                let id = known.unwrap_or_else(|| self.add_older(&record));
                self.older_completed.extend(known.is_none().then_some(id));
                self.trace.events.pop_if(|last| last.action == Action::Defer(id));
                Action::Free(id)
            }
            TorchAction::Reserve { expandable } | TorchAction::Release { expandable } => {
                // Large ranges are over 10 MiB. A longer small one is told by its blocks, later.
                let small = size <= 5 * DRIVER_PAGE && expandable || size == DRIVER_PAGE;
                let id = self.trace.add_segment(Segment { address, size, lane, small, expandable });
                self.segment_sites.push(site);
                if matches!(verb, TorchAction::Reserve { .. }) {
                    Action::Reserve(id)
                } else {
                    Action::Release(id)
                }
            }
            TorchAction::OutOfMemory { device_free } => {
                self.last_refusal = device_free.map(|free| (free, self.trace.events.len()));
                Action::Refuse(self.add_block(None, size, lane, site))
            }
        };
        self.trace.push(time, action);
    }

    pub fn add_final(&mut self, (segment, blocks): (Segment, Vec<BlockRecord>)) {
        self.last_segments.insert(segment);
        for BlockRecord { address, size, requested, pending, site } in blocks {
            let id = self.live.remove(&address).unwrap_or_else(|| {
                let id = self.add_block(Some(address), requested, segment.lane, site);
                self.older.push(id);
                self.older_pending.extend(pending.then_some(id));
                id
            });
            self.trace[id].size = size;
            self.trace[id].requested = self.trace[id].requested.min(size);
            self.facts[id.0 as usize].exact = true;
        }
    }

    pub fn finish(mut self, settings: &Settings) -> Draft {
        let mut settings = settings.clone();
        // Old snapshots have no settings.
        let segments = || self.last_segments.iter().chain(&self.trace.segments);
        settings.expandable |= segments().next().is_some() && segments().all(|it| it.expandable);
        self.trace.settings = settings.to_string();

        let first_segments = self.undo_segment_events();
        if !self.has_completions {
            self.complete_frees_at_once();
        }
        let recorded = self.trace.events.len();
        for &segment in first_segments.iter() {
            let id = self.trace.add_segment(segment);
            self.trace.push(0, Action::Reserve(id));
        }
        self.older.sort_by_key(|&id| self.trace[id].address);
        if !self.skips_requests {
            self.older_pending.append(&mut self.older_completed);
        }
        let allocs = self.older.iter().map(|&id| Action::Alloc(id));
        let actions = allocs.chain(self.older_pending.iter().map(|&id| Action::Defer(id)));
        self.trace.events.extend(actions.map(|action| Event { time_us: 0, action }));
        self.trace.opening = self.trace.events.len() - recorded;
        self.trace.events.rotate_left(recorded);

        // A block that the events leave alive but the final state lacks had its free left out.
        let complete = !self.contradicted && self.live.is_empty();
        Draft {
            trace: self.trace,
            settings,
            facts: self.facts,
            segment_sites: self.segment_sites,
            complete,
        }
    }

    /// With `free_completed` left out, a requested free is taken as done unless it is still pending.
    fn complete_frees_at_once(&mut self) {
        let facts = |id: BlockId| self.facts[id.0 as usize];
        self.trace.events.retain_mut(|event| match event.action {
            Action::Free(id) => !facts(id).deferred,
            Action::Defer(id) if !facts(id).exact => {
                event.action = Action::Free(id);
                true
            }
            _ => true,
        });
        self.live.retain(|_, id| !facts(*id).deferred);
    }

    /// The segments before the first event. On the way, learns their pools and the capacity.
    fn undo_segment_events(&mut self) -> Ranges {
        let mut ranges = std::mem::take(&mut self.last_segments);
        let mut reserved = ranges.iter().fold(0u64, |total, it| total.saturating_add(it.size));
        for index in (0..self.trace.events.len()).rev() {
            if let Some((free, _)) = self.last_refusal.filter(|&(_, at)| at == index) {
                self.trace.capacity = Some(reserved.saturating_add(free));
            }
            match self.trace.events[index].action {
                Action::Reserve(SegmentId(id)) => {
                    let segment = &mut self.trace.segments[id as usize];
                    // Only the newest versions name the pool in events.
                    if let Some(later) = ranges.containing(segment.address) {
                        segment.lane = later.lane;
                    }
                    let removed = ranges.remove(segment);
                    self.contradicted |= removed != segment.size;
                    reserved = reserved.saturating_sub(removed);
                }
                Action::Release(id) => {
                    self.contradicted |= ranges.remove(&self.trace[id]) > 0;
                    ranges.insert(self.trace[id]);
                    reserved = reserved.saturating_add(self.trace[id].size);
                }
                _ => {}
            }
        }
        ranges
    }

    /// Microseconds since the first event. Clocks of several threads may step back.
    fn time(&mut self, time_us: Option<u64>) -> u64 {
        let latest = self.trace.events.last().map_or(0, |event| event.time_us);
        let since = time_us.map(|now| now.saturating_sub(*self.first_time.get_or_insert(now)));
        since.unwrap_or(0).max(latest)
    }

    fn add_block(&mut self, address: Option<u64>, bytes: u64, lane: Lane, site: Site) -> BlockId {
        self.facts.push(BlockFacts { site, ..BlockFacts::default() });
        self.trace.add_block(Block { address, lane, ..Block::of(bytes) })
    }

    fn add_older(&mut self, free: &EventRecord) -> BlockId {
        let id = self.add_block(Some(free.address), free.size, free.lane, free.site);
        self.older.push(id);
        id
    }
}
