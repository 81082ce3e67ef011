//! Holds the limit while a budget's block is open: reads the meter, learns, and makes room.

use lowtide_plan::OpId;
use lowtide_text::{Counting, Floor, Note};
use rustc_hash::FxHashMap;

use crate::backend::{Backend, Done, Reading, Site};
use crate::budget::{Budget, DeviceProfile, FloorEvidence};
use crate::calls::Calls;
use crate::coast::Coast;
use crate::episode::{Episode, Mark, REPLAY_NANOS};
use crate::plans::MOST_FORWARDS;
use crate::stopwatch::Stopwatch;
use crate::tape::Tape;
use crate::verdict::Update;

/// The measurement of one tick's growth.
struct Probe {
    signature: u64,
    /// The bytes that the tape could not drop when the tick's work began.
    base: u64,
    /// Bytes handed back to the tape since. They count, because it might keep them next time.
    returned: u64,
    growth: u64,
    /// The room that was made for it.
    reserved: u64,
}

/// An open `with budget:` block.
pub(crate) struct Block<B: Backend> {
    pub budget: Budget,
    pub device: DeviceProfile,
    pub meter: B::Meter,
    /// The bytes in use on entry.
    pub baseline: u64,
    pub ceiling: Option<u64>,
    pub episode: Option<Episode>,
    pub coast: Option<Coast>,
    /// Recording began partway through an episode, so what came before cannot be dropped.
    pub started_late: bool,
    probe: Option<Probe>,
    /// Gradients that the meter cannot see.
    unseen: u64,
    pub now: u64,
    pub peak: u64,
    /// The peak since the last verdict.
    pub unjudged_peak: u64,
    pub plain_peak: u64,
    pub evidence: FloorEvidence,
    pub update: Option<Update>,
    pub overshot: bool,
    pub coasted: bool,
    /// The floor that an error has named.
    pub floor: Option<Floor>,
    pub planned: Option<bool>,
    pub recomputed_ops: u64,
    /// How many saved values from each site were stored as FP8, and their bytes before that.
    pub rounded: FxHashMap<Site, (u64, u64)>,
    pub forward_cost: u64,
    pub replay_cost: u64,
    /// What recording took. On an asynchronous device it overlaps with the kernels.
    pub recording_cost: u64,
    pub stopwatch: Stopwatch,
    pub calls: Calls,
    pub notes: Vec<Note>,
    /// The most that one compiled region returned.
    pub largest_compiled: u64,
}

impl<B: Backend> Block<B> {
    pub fn new(
        mut budget: Budget,
        device: DeviceProfile,
        meter: B::Meter,
        now: u64,
        free: u64,
    ) -> Self {
        Block {
            ceiling: budget.ceiling(&device, now, free),
            evidence: FloorEvidence { undroppable: now, ..Default::default() },
            budget,
            device,
            meter,
            baseline: now,
            episode: None,
            coast: None,
            started_late: false,
            probe: None,
            unseen: 0,
            now,
            peak: now,
            unjudged_peak: now,
            plain_peak: now,
            update: None,
            overshot: false,
            coasted: false,
            floor: None,
            planned: None,
            recomputed_ops: 0,
            rounded: FxHashMap::default(),
            forward_cost: 0,
            replay_cost: 0,
            recording_cost: 0,
            stopwatch: Stopwatch::start(),
            calls: Calls::default(),
            notes: Vec::new(),
            largest_compiled: 0,
        }
    }

    pub fn expect_gradients(&mut self, bytes: u64) {
        if self.device.counting == Counting::OpOutputs {
            self.unseen = bytes;
        }
    }

    fn note(&mut self, note: Note) {
        self.notes.extend((!self.notes.contains(&note)).then_some(note));
    }

    pub fn note_eviction(&mut self) {
        self.episode.iter_mut().for_each(|episode| episode.evictions += 1);
    }

    pub fn note_returned(&mut self, bytes: u64) {
        self.probe.iter_mut().for_each(|probe| probe.returned += bytes);
    }

    /// What is left free for what differs from run to run, and for taking a checksum.
    pub fn margin(&self) -> u64 {
        let share = self.device.checksum_share;
        self.device.jitter + share.map_or(0, |share| self.budget.largest_result / share)
    }

    fn target(&self) -> Option<u64> {
        self.ceiling.map(|ceiling| ceiling.saturating_sub(self.margin()))
    }
}

impl<B: Backend> Tape<B> {
    /// Adds a remark to the open block's report.
    pub fn note(&mut self, note: Note) {
        self.block.iter_mut().for_each(|block| block.note(note.clone()));
    }

    /// Whether an op that searches for its kernel may be replayed. Only a budget sees backward
    /// begin, and can keep it on the thread that did the search.
    pub fn replays_searches(&self) -> bool {
        self.block.as_ref().is_some_and(|block| !block.budget.keeps_searched)
    }

    /// Comes before an op that may search for its kernel, and that the tape is not otherwise told
    /// of, with its signature. It comes again afterwards, with none.
    pub fn set_searching(&mut self, signature: Option<u64>) -> Done<(), B> {
        self.close_step()?;
        if let Some(tuning) = self.block.as_mut().map(|block| &mut block.budget.tuning) {
            let is_trial = signature.is_some_and(|signature| tuning.is_new(signature));
            tuning.set_trial(is_trial);
        }
        Ok(())
    }

    /// Whether the open block counts an accelerator's memory.
    pub fn is_on_accelerator(&self) -> bool {
        self.block.as_ref().is_some_and(|block| !block.device.is_synchronous())
    }

    /// Whether backward has to run on this thread, for replays to choose the kernels that the
    /// first runs did.
    pub fn is_thread_bound(&self) -> bool {
        self.block.as_ref().is_some_and(|block| block.budget.is_thread_bound)
    }

    /// Starts to record: an op needs gradients, or a checkpoint region opens.
    pub fn start_recording(&mut self) -> Done<(), B> {
        if !std::mem::replace(&mut self.recording, true) {
            if let Some(block) = &mut self.block {
                block.started_late |= block.coast.take().is_some();
            }
            if self.plain_saved_bytes == 0 {
                self.saved.forget_sizes();
            }
            self.start_episode()?;
        }
        Ok(())
    }

    pub(crate) fn start_episode(&mut self) -> Done<(), B> {
        if self.block.as_ref().is_none_or(|block| block.episode.is_some() || block.coast.is_some())
        {
            return Ok(());
        }
        self.close_step()?;
        self.observe()?;
        self.next_serial += 1;
        let Some(block) = &mut self.block else { return Ok(()) };
        block.end_update();
        let mut episode = Episode::new(self.next_serial, block.now, self.force_replay);
        episode.trace.partial = block.started_late;
        episode.trace.problem.graph.set_smallest_candidate(block.device.smallest_drop);
        block.episode = Some(episode);
        Ok(())
    }

    /// Reads the meter for the block's own totals.
    pub(crate) fn observe(&mut self) -> Done<Option<Reading>, B> {
        let Some(block) = &mut self.block else { return Ok(None) };
        let seen = self.backend.read(&mut block.meter)?;
        let reading = Reading { now: seen.now + block.unseen, peak: seen.peak + block.unseen };
        block.now = reading.now;
        if !block.budget.tuning.is_trial() {
            block.unjudged_peak = block.unjudged_peak.max(reading.peak);
        } else if block.ceiling.is_some_and(|ceiling| reading.peak > ceiling) {
            block.budget.tuning.note_overshoot();
            block.note(Note::Autotuning);
        }
        if reading.peak > block.peak {
            block.peak = reading.peak;
            self.holdings.mark_peak();
        }
        Ok(Some(reading))
    }

    /// Reads the meter and charges the peak to the step in progress. This must come before any
    /// change in what the tape holds, and [`Tape::observe`] after it.
    pub(crate) fn sample(&mut self) -> Done<(), B> {
        let (Some(reading), Some(block)) = (self.observe()?, &mut self.block) else {
            return Ok(());
        };
        let busy = reading.peak.saturating_sub(self.graph.private_bytes());
        let tuning = &mut block.budget.tuning;
        if let Some(Probe { signature, base, reserved, .. }) = block.probe
            && tuning.is_trial()
            && reading.peak - reading.now > reserved + block.device.jitter
        {
            tuning.set_aside(signature, busy.saturating_sub(base));
            block.evidence.incomplete = true;
            block.probe = None;
            return Ok(());
        }
        block.plain_peak = block.plain_peak.max(busy + self.plain_saved_bytes);
        if block.coast.is_none() && !block.started_late && !tuning.is_trial() {
            block.evidence.undroppable = block.evidence.undroppable.max(busy);
        }
        if let Some(probe) = &mut block.probe {
            probe.growth = probe.growth.max((busy + probe.returned).saturating_sub(probe.base));
        }
        let Some(episode) = &mut block.episode else { return Ok(()) };
        let plain_rise = (busy + self.plain_saved_bytes).saturating_sub(episode.trace.start);
        episode.trace.plain_rise = episode.trace.plain_rise.max(plain_rise);
        episode.most_saved = episode.most_saved.max(self.plain_saved_bytes);
        episode.doomed |= !tuning.is_trial() && block.ceiling.is_some_and(|ceiling| busy > ceiling);
        let steps = &mut episode.trace.problem.steps;
        if let (Some(tick), Some(probe)) = (episode.trace.ticks.last_mut(), &block.probe)
            && tick.step + 1 == steps.len()
        {
            tick.growth = tick.growth.max(busy.saturating_sub(probe.base));
        }
        steps.last_mut().into_iter().for_each(|step| step.busy = step.busy.max(busy));
        Ok(())
    }

    /// Finishes measuring the step in progress, and takes over what its user has let go.
    pub(crate) fn close_step(&mut self) -> Done<(), B> {
        self.sample()?;
        if let Some(block) = &mut self.block
            && let Some(probe) = block.probe.take()
            && block.device.counting == Counting::Exact
        {
            block.budget.growths.merge(probe.signature, probe.growth, u64::max);
        }
        self.poll()
    }

    pub(crate) fn open_step(&mut self, tick: Option<Mark>, may_replay: bool) -> Done<(), B> {
        self.observe()?;
        let Some(block) = &mut self.block else { return Ok(()) };
        let target = block.target();
        let Some(episode) = &mut block.episode else { return Ok(()) };
        let trace = &episode.trace;
        if let Some(opening) = tick.filter(|_| trace.ticks.is_empty() && !trace.dictated) {
            let room = target.map(|target| target.saturating_sub(trace.start));
            episode.script = block.budget.plans.find(opening, trace.start, room);
        }
        episode.open_step(tick, may_replay, block.now.saturating_sub(self.graph.private_bytes()));
        Ok(())
    }

    pub(crate) fn open_step_if_offered(&mut self) -> Done<(), B> {
        let episode = self.block.as_ref().and_then(|block| block.episode.as_ref());
        if episode.is_some_and(Episode::has_offers) {
            self.open_step(None, false)
        } else {
            self.observe().map(|_| ())
        }
    }

    /// How far memory rose the last time that this work ran, or the same work on larger tensors.
    pub(crate) fn known_growth(&self, signature: u64) -> Option<u64> {
        let block = self.block.as_ref()?;
        let bound = block.episode.as_ref().and_then(Episode::cue).map(|(_, tick)| tick.growth);
        let base = block.now.saturating_sub(self.graph.private_bytes());
        // There is no point in making room for what cannot fit. It may not come again.
        let fits = |&growth: &u64| block.target().is_some_and(|target| base + growth <= target);
        let doubtful = || block.budget.tuning.growth_set_aside(signature).filter(fits);
        let measured = block.budget.growths.get(signature).or_else(doubtful);
        // A plan counts on its own figures, which leave out what is freed along the way.
        if self.follows_plan() { bound } else { measured.or(bound) }
    }

    /// An estimate is of use if there is something to evict, or no measurement will follow.
    pub(crate) fn needs_estimate(&self) -> bool {
        let is_blind = |block: &Block<B>| block.device.counting != Counting::Exact;
        self.block.as_ref().is_some_and(|it| self.graph.evictable_bytes() > 0 || is_blind(it))
    }

    pub(crate) fn make_room(&mut self, need: u64) -> Done<(), B> {
        // An estimate that does not fit may still be too cautious, so the work goes ahead.
        self.with_replayer(|replayer, tape| replayer.make_room(tape, need)).map(|_| ())
    }

    /// Makes room for the work of the present tick, and starts to measure it.
    pub(crate) fn reserve(&mut self, signature: u64, growth: u64, is_trial: bool) -> Done<(), B> {
        self.make_room(growth)?;
        let Some(block) = &mut self.block else { return Ok(()) };
        let base = block.now.saturating_sub(self.graph.private_bytes());
        block.probe = Some(Probe { signature, base, returned: 0, growth: 0, reserved: growth });
        block.budget.tuning.set_trial(is_trial);
        if let Some(trace) = block.episode.as_mut().map(|episode| &mut episode.trace)
            && let (Some(tick), Some(step)) =
                (trace.ticks.last_mut(), trace.problem.steps.last_mut())
            && block.device.counting != Counting::Exact
        {
            (tick.growth, step.busy) = (growth, base + growth);
        }
        Ok(())
    }

    /// What the op that has just run allocated, if the meter can tell.
    pub(crate) fn measure_op(&mut self) -> Done<Option<u64>, B> {
        self.sample()?;
        let block = self.block.as_ref().filter(|block| block.device.counting == Counting::Exact);
        Ok(block.and_then(|block| block.probe.as_ref()).map(|probe| probe.growth))
    }

    /// First runs include warm-up and every run includes noise, so the least time is the best.
    pub(crate) fn learn_cost(&mut self, signature: u64, cost: u64) -> u64 {
        let Some(block) = &mut self.block else { return cost };
        let least = block.budget.costs.merge(signature, cost, u64::min);
        block.stopwatch.note_op(cost, least);
        least
    }

    pub(crate) fn count_replay(&mut self, op: OpId) -> Done<(), B> {
        self.observe()?;
        let checked = self.graph[op].results().filter(|&id| self.entries[id].is_saved());
        let cost = self.graph[op].cost
            + REPLAY_NANOS
            + checked.map(|id| self.checksum_cost(id)).sum::<u64>();
        let Some(block) = &mut self.block else { return Ok(()) };
        block.recomputed_ops += 1;
        block.replay_cost += cost;
        if let Some(episode) = &mut block.episode {
            episode.replay_cost += self.graph[op].cost;
            episode.doomed |= episode.replay_cost > MOST_FORWARDS * self.graph.recorded_cost();
        }
        Ok(())
    }

    /// Whether memory is short enough that checkpoints are worth more than their bytes.
    pub(crate) fn is_pressed(&self) -> bool {
        let Some(block) = &self.block else { return self.leftover_cap.is_some() };
        let has_evicted = block.episode.as_ref().is_some_and(|episode| episode.evictions > 0);
        block.ceiling.is_none() || block.budget.was_pressed || has_evicted
    }

    pub(crate) fn excess_bytes(&mut self, need: u64) -> Done<u64, B> {
        self.observe()?;
        let evictable = self.graph.evictable_bytes();
        let Some(block) = &self.block else {
            return Ok(self.leftover_cap.map_or(0, |cap| evictable.saturating_sub(cap)));
        };
        let episode = block.episode.as_ref().filter(|_| self.backward.is_none());
        let need = need + episode.map_or(0, |episode| episode.rounding_room);
        let over = |ceiling: u64| (block.now + need).saturating_sub(ceiling);
        // Below a peak that has been reached anyway, keeping more costs nothing.
        let frugal = || {
            over(block.peak)
                .min(evictable.saturating_sub(self.saved.frugal_allowance(self.plain_saved_bytes)))
        };
        let doomed = block.episode.as_ref().is_some_and(|episode| episode.doomed);
        Ok(match block.target() {
            Some(target) if doomed => over(target).min(frugal()),
            Some(target) => over(target),
            None if self.follows_plan() => 0,
            None => frugal(),
        })
    }
}
