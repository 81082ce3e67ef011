//! A step, which is one `with budget:` block: its meter and its iteration.

use std::sync::Arc;

use lowtide_plan::Graph;
use lowtide_tape::{Backend, Tape};
use lowtide_text::{Counting, Note, Offloaded, Shortfall, Stage};
use lowtide_units::{Bytes, Digest, Nanos};

use crate::aim::unless_thrashing;
use crate::budget::{Budget, Learned};
use crate::calls::{Calls, Progress};
use crate::device::DeviceProfile;
use crate::error::{Done, Error};
use crate::failures::{Shortage, Terms};
use crate::forecast::Request;
use crate::host::HostWork;
use crate::iteration::{Iteration, Recorded};
use crate::meter::{Meter, Reading};
use crate::passthrough::{Passthrough, Start};
use crate::probe::Probe;
use crate::quantizer::Quantizer;
use crate::report::Report;
use crate::tiling::Tiling;
use crate::totals::Totals;
use crate::trace::{Cursor, Signature, Trace, Tracer};
use crate::verdict::{Judge, Verdict};

pub(crate) struct Step<B: Backend> {
    pub calls: Calls,
    /// Present if the budget is lossy.
    pub quantizer: Option<Quantizer>,
    pub tiling: Tiling,
    budget: Budget,
    device: DeviceProfile,
    meter: Meter<B::Error>,
    iteration: Iteration,
    probe: Option<Probe>,
    /// The most bytes that could not be freed, since [`Step::replace_busiest`].
    busiest: Bytes,
    totals: Totals,
    /// The device has refused an op of this unmarked step, which is waiting to be closed.
    is_interrupted: bool,
}

impl<B: Backend> Step<B> {
    pub fn new(
        mut budget: Budget,
        device: DeviceProfile,
        meter: Meter<B::Error>,
        (free, offloaded): (Bytes, Bytes),
        tape: &Tape<B>,
    ) -> Self {
        budget.learned.begin_step();
        budget.judge.open(meter.now(), (free, offloaded), &device);
        let mut step = Step {
            calls: Calls::new(tape.saved()),
            is_interrupted: false,
            quantizer: budget.precision.is_lossy.then(Quantizer::default),
            tiling: Tiling::default(),
            budget,
            device,
            iteration: Iteration::NotBegun,
            probe: None,
            busiest: Bytes::ZERO,
            totals: Totals::new(meter.now(), tape.makers().clock()),
            meter,
        };
        step.note_result(Bytes::ZERO, false);
        step.note_bounds();
        step
    }

    pub fn into_budget(self) -> Budget {
        self.budget
    }

    pub fn budget_mut(&mut self) -> &mut Budget {
        &mut self.budget
    }

    pub fn device(&self) -> &DeviceProfile {
        &self.device
    }

    pub fn is_exact(&self) -> bool {
        !self.budget.precision.is_inexact
    }

    pub fn judge(&self) -> &Judge {
        &self.budget.judge
    }

    pub fn judge_mut(&mut self) -> &mut Judge {
        &mut self.budget.judge
    }

    pub fn learned(&self) -> &Learned {
        &self.budget.learned
    }

    pub fn learned_mut(&mut self) -> &mut Learned {
        &mut self.budget.learned
    }

    pub fn meter(&self) -> &Meter<B::Error> {
        &self.meter
    }

    pub fn meter_mut(&mut self) -> &mut Meter<B::Error> {
        &mut self.meter
    }

    /// The bytes in use that no eviction could free.
    pub fn lasting(&self, graph: &Graph) -> Bytes {
        self.meter.now().above(graph.private_bytes())
    }

    pub fn tracer(&self) -> Option<&Tracer> {
        self.iteration.recorded().map(|it| &it.tracer)
    }

    pub fn tracer_mut(&mut self) -> Option<&mut Tracer> {
        self.iteration.recorded_mut().map(|it| &mut it.tracer)
    }

    pub fn cursor(&self) -> Option<Cursor<'_>> {
        self.tracer()?.cursor()
    }

    /// The earlier iteration that the present one is taken to repeat.
    pub fn precedent(&self) -> Option<&Trace> {
        self.iteration.precedent()
    }

    pub fn passthrough(&self) -> Option<&Passthrough> {
        self.iteration.passthrough()
    }

    pub fn is_passing_through(&self) -> bool {
        self.passthrough().is_some()
    }

    /// See [`Iteration::has_unrecorded_part`].
    pub fn has_unrecorded_part(&self) -> bool {
        self.iteration.has_unrecorded_part()
    }

    pub fn is_in_iteration(&self) -> bool {
        self.is_passing_through() || self.iteration.recorded().is_some()
    }

    /// Whether an event's own work has begun, and the replays before it are over.
    pub fn is_at_work(&self) -> bool {
        self.probe.is_some()
    }

    /// Room has been made for so many more bytes of the present event's work.
    pub fn reserve_more(&mut self, bytes: Bytes) {
        self.probe.iter_mut().for_each(|probe| probe.reserved += bytes);
    }

    /// The room that was made for the present event's work, less what that holds now.
    pub fn reserved_but_unused(&self, graph: &Graph) -> Bytes {
        self.probe.map_or(Bytes::ZERO, |it| (it.base + it.reserved).above(self.lasting(graph)))
    }

    pub fn is_over_budget(&self) -> bool {
        self.iteration.recorded().is_some_and(|it| it.is_over_budget)
    }

    /// Whether it has recomputed more than `"min"` ever would.
    pub fn is_thrashing(&self) -> bool {
        self.iteration.recorded().is_some_and(Recorded::is_thrashing)
    }

    /// So many bytes have left the device, some of them `old` ones from before the step.
    pub fn note_relief(&mut self, bytes: Bytes, old: Bytes) {
        self.totals.note_departure(old);
        self.budget.judge.note_offloaded(bytes, self.device.margin);
        self.note_release(bytes);
        self.iteration.recorded_mut().into_iter().for_each(Recorded::note_relief);
    }

    /// Transfers have begun or ended since the last reading, and so much is `held` in the tiers.
    pub fn note_transfer(&mut self, held: Offloaded, padding: Bytes) -> Done<(), B> {
        self.meter.set_padding(Bytes::ZERO);
        let peak = self.meter.read()?.peak;
        self.budget.judge.note_peak(peak);
        self.meter.set_padding(padding);
        self.totals.note_offloaded(held);
        Ok(())
    }

    /// Whether memory is short enough that checkpoints are worth more than their bytes.
    pub fn is_under_pressure(&self) -> bool {
        let has_evicted = self.iteration.recorded().is_some_and(|it| it.has_evicted);
        self.judge().ceiling().is_none() || self.learned().was_under_pressure || has_evicted
    }

    pub fn progress(&self, tape: &Tape<B>) -> Progress {
        match self.is_interrupted {
            true => Progress::Abandoned,
            false => self.calls.progress(tape.saved(), self.is_in_iteration()),
        }
    }

    pub fn note(&mut self, note: Note) {
        self.totals.note(note);
    }

    pub fn note_eviction(&mut self) {
        self.iteration.recorded_mut().into_iter().for_each(|it| it.has_evicted = true);
        let (now, is_on_host) = (self.meter.now(), self.device.is_synchronous());
        if let Some(tracer) = self.tracer_mut().filter(|_| is_on_host) {
            tracer.give_up_if_large(now);
        }
    }

    pub fn note_release(&mut self, bytes: Bytes) {
        self.probe.iter_mut().for_each(|probe| probe.released += bytes);
    }

    /// An op has returned `bytes`. Room is left for their checksum, and for jitter.
    pub fn note_result(&mut self, bytes: Bytes, is_compiled: bool) {
        let largest = &mut self.budget.learned.largest_result;
        largest.raise_to(bytes);
        let checksum = self.device.checksum_share.map_or(Bytes::ZERO, |share| *largest / share);
        self.budget.judge.set_reserve(self.device.jitter + checksum);
        if is_compiled {
            self.totals.note_compiled(bytes);
        }
    }

    /// An op that took `cost` has run again, and its `checksums` have taken so long.
    pub fn note_replay(&mut self, graph: &Graph, cost: Nanos, checksums: Nanos, work: HostWork) {
        self.totals.note_overhead(cost + checksums, work);
        self.iteration
            .recorded_mut()
            .into_iter()
            .for_each(|it| it.note_replay(cost, graph.recorded_cost()));
    }

    pub fn note_overhead(&mut self, kernels: Nanos, work: HostWork) {
        self.totals.note_overhead(kernels, work);
    }

    /// First runs include warm-up and every run includes noise, so the least time is the best.
    pub fn learn_cost(&mut self, work: Digest, cost: Nanos) -> Nanos {
        let least = self.budget.learned.costs.merge(work, cost, Nanos::min);
        self.totals.note_op(cost, least);
        least
    }

    pub fn expect_gradients(&mut self, bytes: Bytes) {
        if self.device.counting == Counting::OpOutputs {
            self.meter.set_unseen(bytes);
        }
    }

    /// Whether a slow meter is seldom read. An iteration that follows a plan has nothing to measure.
    pub fn reckons(&self) -> bool {
        self.device.counting == Counting::Sampled && self.cursor().is_some()
    }

    /// A backward is about to run, with this newest autograd `node`.
    pub fn note_backward(&mut self, request: Request, node: u64) {
        if self.passthrough().is_some_and(|it| !it.expects(request, node)) {
            self.end_passthrough();
        }
        let reckons = self.reckons();
        if let Some(recorded) = self.iteration.recorded_mut() {
            recorded.tracer.note_backward(request, node);
            recorded.is_reckoned |= reckons;
        }
    }

    /// A node has made its results. They are worth a reading if they could be the step's peak.
    pub fn note_node_ending(&mut self, graph: &Graph) {
        let may_peak = |it: &Probe| {
            it.released == Bytes::ZERO && it.estimate() + graph.private_bytes() > self.meter.peak()
        };
        if self.probe.as_ref().is_some_and(may_peak) {
            self.meter.distrust_reckoning();
        }
    }

    /// Reads the meter for the step's own totals. This comes after any change in what the tape holds.
    pub fn observe(&mut self, tape: &mut Tape<B>) -> Done<Reading, B> {
        let (settled, earlier_peak) = (self.meter.now(), self.meter.peak());
        let reading = match self.reckons() {
            true => self.meter.reckon(tape.store().turnover(), self.judge().utmost())?,
            false => self.meter.read()?,
        };
        let peak = reading.peak - self.meter.padding();
        if peak > earlier_peak {
            self.budget.learned.offloading.note_peak();
            let is_updating = matches!(self.iteration, Iteration::Update(_));
            self.totals.note_peak(tape, (settled.above(self.meter.padding()), peak), is_updating);
        }
        if !self.learned().autotuning.is_trial() {
            self.budget.judge.note_peak(peak);
        } else if self.judge().is_passed_by(peak) {
            self.budget.learned.autotuning.note_overshoot();
            self.note(Note::Autotuning);
        }
        Ok(reading)
    }

    /// Reads the meter, and charges the peak to the present event. This comes before any change in
    /// what the tape holds. Returns the event's growth so far, if the meter can tell.
    pub fn sample(&mut self, tape: &mut Tape<B>) -> Done<Option<Bytes>, B> {
        let reading = self.observe(tape)?;
        let (busy, saved) =
            (reading.peak.above(tape.graph().private_bytes()), tape.store().plain_saved_bytes());
        let Budget { judge, learned: Learned { autotuning, offloading, .. }, .. } =
            &mut self.budget;
        let (is_trial, transient) = (autotuning.is_trial(), reading.peak.above(reading.now));
        if let Some(probe) =
            self.probe.take_if(|it| is_trial && transient > it.reserved + self.device.jitter)
        {
            autotuning.set_aside(probe.work, busy.above(probe.base));
            judge.note_incomplete();
            return Ok(None);
        }
        let plain = self.tiling.untiled(busy + saved, busy.above(transient) + saved);
        let plain = offloading.without_offloading(plain);
        self.totals.note_plain_usage(plain);
        self.busiest.raise_to(busy);
        // A bound counts all that has come and gone, so it only ever lowers an estimate.
        let bound = reading.bound.map(|it| it.above(tape.graph().private_bytes()));
        let most = bound.zip(self.probe).map(|(bound, probe)| bound.min(probe.estimate()));
        let most = busy.max(most.unwrap_or_default());
        let is_whole = match &mut self.iteration {
            Iteration::Recorded(recorded) => {
                recorded.tracer.note_peak(reading.peak);
                recorded.tracer.note_plain_usage(plain);
                recorded.tracer.note_inexact_saving(self.tiling.counts.inexact_saving.get());
                recorded.tracer.note_usage(most, self.probe.map(|probe| probe.base));
                recorded.most_saved.raise_to(saved);
                recorded.is_over_budget |= !is_trial && judge.is_passed_by(busy);
                !recorded.is_late
            }
            Iteration::NotBegun | Iteration::Update(_) | Iteration::Failed(_) => true,
            Iteration::Passthrough(_) | Iteration::Outgrown => false,
        };
        if is_whole && !is_trial {
            judge.note_unfreeable(busy);
        }
        let growth = self.probe.as_mut().map(|probe| probe.note(most));
        Ok(growth.filter(|_| self.device.counts_exactly() || bound.is_some()))
    }

    /// For measuring work that spans several events.
    pub fn replace_busiest(&mut self, bytes: Bytes) -> Bytes {
        std::mem::replace(&mut self.busiest, bytes)
    }

    /// `allowance`: what the event should have room to keep, so as not to thrash.
    pub fn end_event(&mut self, tape: &mut Tape<B>, allowance: Bytes) -> Done<(), B> {
        if let (Some(growth), Some(probe)) = (self.sample(tape)?, self.probe.take()) {
            self.budget.learned.growths.merge(probe.work, growth, Bytes::max);
            self.budget.judge.aim().note_need(probe.base + growth + allowance);
            let is_surprise = probe.reserved > Bytes::ZERO && growth > probe.reserved;
            if let Some(signature) = self.signature().filter(|_| is_surprise) {
                self.budget.learned.underestimates.note(signature, growth);
            }
        }
        Ok(())
    }

    /// The present event's. One without a size of its own, as at the start of backward, gets the
    /// first op's.
    fn signature(&self) -> Option<Signature> {
        let fixed = &self.tracer()?.trace().fixed;
        let (first, last) = (fixed.first()?.signature, fixed.last()?.signature);
        Some(if last.size == Bytes::ZERO { Signature { size: first.size, ..last } } else { last })
    }

    /// What the present event's `work` takes if it is new, and was underestimated at other shapes.
    pub fn scaled_growth(&self, work: Digest) -> Bytes {
        let is_new = self.cursor().is_none() && self.learned().growths.get(work).is_none();
        let signature = self.signature().filter(|_| is_new);
        signature.map_or(Bytes::ZERO, |it| self.learned().underestimates.scaled(it))
    }

    /// The room to make for `work` that is expected to take `growth`, and what it is sure to take.
    /// An estimate is cautious, and no ground to start offloading. But a step that does offload is
    /// at its limit throughout, and can afford more caution.
    pub fn doubt(&self, work: Digest, growth: Bytes) -> (Bytes, Bytes) {
        if self.cursor().is_some() || self.learned().growths.get(work).is_some() {
            return (growth, growth);
        }
        let more = if self.learned().offloading.is_on { growth / 16 } else { Bytes::ZERO };
        (growth + more, growth.above(self.device.workspace) / 4 * 3)
    }

    /// The first fixed event picks the plan.
    pub fn begin_event(
        &mut self,
        tape: &mut Tape<B>,
        signature: Option<Signature>,
        may_replay: bool,
    ) -> Done<(), B> {
        self.observe(tape)?;
        let idle = self.lasting(tape.graph());
        let Iteration::Recorded(recorded) = &mut self.iteration else { return Ok(()) };
        let trace = recorded.tracer.trace();
        if let Some(opening) = signature.filter(|_| trace.fixed.is_empty() && !recorded.is_forced) {
            let offloading = &self.budget.learned.offloading;
            let (slack, for_moves) = (offloading.slack(), offloading.room_for_moves());
            let room = self.budget.judge.target().map(|target| target.above(trace.start + slack));
            let cached = self.budget.learned.plans.find(opening, trace.start, (room, for_moves));
            let mut cached = cached.map_err(Error::Plan)?;
            // Here only an iteration without a plan is measured, and this one is not yet.
            if let Some(it) = cached.as_mut().filter(|_| self.device.counting == Counting::Sampled)
            {
                it.solution.take_if(|_| !it.trace.starts_like(trace.start));
            }
            let has_leeway = self.budget.judge.has_leeway();
            let mut cached = if has_leeway { cached.map(unless_thrashing) } else { cached };
            let may_be_lean = recorded.may_be_lean && room.is_some() && self.quantizer.is_none();
            if let Some(it) = &mut cached
                && !(may_be_lean
                    && it.solution.is_some()
                    && self.budget.learned.reliance.allows_lean(&it.trace, &trace.traits))
            {
                it.needless_records = Arc::default();
            }
            recorded.tracer.follow(cached);
        }
        recorded.tracer.begin_event(signature, may_replay, idle);
        recorded.tracer.note_inexact_saving(self.tiling.counts.inexact_saving.get());
        Ok(())
    }

    /// How far memory rose the last time that this work ran, or the same work on larger tensors.
    pub fn known_growth(&self, graph: &Graph, work: Digest) -> Option<Bytes> {
        let bound = self.tracer().and_then(Tracer::matching_event).map(|event| event.growth);
        // There is no point in making room for what cannot fit. It may not come again.
        let fits = |&growth: &Bytes| Some(self.lasting(graph) + growth) <= self.judge().target();
        let doubtful = || self.learned().autotuning.growth_set_aside(work).filter(fits);
        // A plan counts on its own figures, which leave out what is freed along the way.
        match self.cursor() {
            Some(_) => bound,
            None => self.learned().growths.get(work).or_else(doubtful).or(bound),
        }
    }

    /// The present event's own work begins, with room for `reserved` bytes.
    pub fn begin_work(&mut self, graph: &Graph, work: Digest, reserved: Bytes, is_trial: bool) {
        let base = self.lasting(graph);
        let is_blind = !self.device.counts_exactly() && !self.meter.has_bounds();
        self.probe = Some(Probe::new(work, base, reserved));
        self.budget.learned.autotuning.set_trial(is_trial);
        if let Some(tracer) = self.tracer_mut().filter(|_| is_blind) {
            tracer.note_usage(base + reserved, Some(base));
        }
    }

    fn start(&self, now: Bytes, may_offload: bool) -> Start {
        let room = self.judge().target().unwrap_or_default().above(now);
        let ceiling = self.judge().ceiling().unwrap_or_default();
        Start { now, room, ceiling, jitter: self.device.jitter, may_offload }
    }

    /// An iteration is about to begin with `opening`, at the newest autograd `node`. Returns
    /// whether it will go unrecorded.
    pub fn begin_passthrough(&mut self, opening: Signature, node: u64, may_offload: bool) -> bool {
        let is_free = !self.is_in_iteration()
            && !self.has_unrecorded_part()
            && self.device.counting != Counting::OpOutputs
            && !self.learned().offloading.is_on;
        let start = self.start(self.meter.now(), may_offload);
        let found = is_free.then(|| self.learned().slack.passthrough(opening, node, start));
        let Some(passthrough) = found.flatten() else { return false };
        self.set_iteration(Iteration::Passthrough(passthrough));
        true
    }

    /// Ends a passthrough that has taken more than it should have by the newest autograd `node`.
    pub fn review_passthrough(&mut self, node: u64, has_spilled: bool) {
        if has_spilled
            || self.passthrough().is_some_and(|it| it.is_outgrown(node, self.meter.now()))
        {
            self.end_passthrough();
        }
    }

    /// The rest of the iteration will be recorded.
    pub fn end_passthrough(&mut self) {
        if let Some(burden) = self.passthrough().map(|it| it.burden(self.meter.now())) {
            self.budget.learned.offloading.set_burden(burden);
            self.budget.learned.slack.note_setback();
            self.iteration = Iteration::Outgrown;
        }
    }

    pub fn begin_recording(&mut self, is_forced: bool, may_offload: bool, is_offloading: bool) {
        let is_late = matches!(self.iteration, Iteration::Outgrown);
        let mut tracer = Tracer::new(self.meter.now(), self.device.smallest_freed);
        tracer.traits().is_partial = is_late;
        tracer.traits().is_queued = !self.device.is_synchronous();
        self.quantizer.iter_mut().for_each(Quantizer::begin_iteration);
        let may_be_lean = may_offload && !is_offloading && !is_late && self.device.counts_exactly();
        let recorded = Recorded {
            tracer,
            is_late,
            is_forced,
            may_offload,
            may_be_lean,
            ..Recorded::default()
        };
        self.set_iteration(Iteration::Recorded(Box::new(recorded)));
    }

    /// Returns the one before.
    fn set_iteration(&mut self, iteration: Iteration) -> Iteration {
        if let Iteration::Update(lasting) | Iteration::Failed(lasting) = self.iteration {
            self.budget.judge.end_update(lasting.max(self.meter.now()));
        }
        std::mem::replace(&mut self.iteration, iteration)
    }

    /// `is_partial`: much of what it saved is still waiting for a backward.
    fn end_iteration(&mut self, is_partial: bool) {
        let ended = self.set_iteration(Iteration::NotBegun);
        let start = ended.recorded().map(|it| self.start(it.tracer.trace().start, it.may_offload));
        let (Budget { judge, learned, .. }, totals) = (&mut self.budget, &mut self.totals);
        learned.autotuning.set_trial(false);
        let trace = match ended {
            Iteration::Passthrough(passthrough) => {
                totals.note_passthrough(&passthrough.trace);
                passthrough.trace
            }
            Iteration::Recorded(mut recorded) => {
                recorded.tracer.traits().is_partial |= is_partial;
                let is_planned = recorded.tracer.cursor().is_some();
                recorded.tracer.traits().was_planned = is_planned;
                recorded.tracer.traits().was_plain = recorded.replay_cost == Nanos::ZERO
                    && !recorded.has_evicted
                    && self.tiling.tiled().is_empty();
                let (trace, cached) = recorded.tracer.finish(learned.offloading.movable_bytes());
                let trace = Arc::new(trace);
                totals.note_recorded(&trace, is_planned);
                if is_planned {
                    learned.offloading.note_replays(recorded.replay_cost, trace.forward_cost);
                }
                learned.was_under_pressure =
                    recorded.has_evicted || (is_planned && recorded.replay_cost > Nanos::ZERO);
                if !learned.autotuning.end_iteration() && !recorded.is_forced {
                    let has_served = is_planned && !recorded.has_evicted && !judge.has_overshot();
                    learned.reliance.note_iteration(has_served);
                    let followed = cached.as_ref().filter(|_| has_served).map(|it| &*it.trace);
                    match &cached {
                        _ if !recorded.is_reckoned => {
                            learned.plans.remember(trace.clone(), followed)
                        }
                        Some(it) if judge.has_overshot() => learned.plans.forget(&it.trace),
                        _ => {}
                    }
                    start.into_iter().for_each(|start| learned.slack.note(&trace, start));
                }
                cached.filter(|_| recorded.is_reckoned).map_or(trace, |it| it.trace)
            }
            _ => return,
        };
        judge.note_iteration(trace);
    }

    /// Whether much of what the iteration saved is left, as of a GAN's other half.
    fn has_graph_left(&self, tape: &Tape<B>) -> bool {
        let most_saved = self.iteration.recorded().map_or(Bytes::ZERO, |it| it.most_saved);
        tape.store().plain_saved_bytes() > most_saved / 10
    }

    /// A backward is over. If it `has_completed`, raises for a limit that is out of reach.
    pub fn end_backward(
        &mut self,
        tape: &mut Tape<B>,
        has_completed: bool,
        retains_graph: bool,
    ) -> Done<(), B> {
        self.observe(tape)?;
        self.is_interrupted = false;
        self.note_bounds();
        let verdict = if has_completed { self.judge_peak(tape, !retains_graph) } else { Ok(()) };
        if !has_completed {
            self.budget.judge.note_incomplete();
        }
        if !has_completed || !(retains_graph || self.has_graph_left(tape)) {
            self.end_iteration(!has_completed);
            self.budget.judge.take_overshoot();
            let next = if has_completed { Iteration::Update } else { Iteration::Failed };
            self.iteration = next(self.meter.now());
        }
        if verdict.is_err() || !has_completed || retains_graph {
            return verdict;
        }
        let verdict = self.budget.judge.judge_next_update(self.lasting(tape.graph()));
        self.raise(tape, verdict)
    }

    /// For an optimizer's step, which may come after the block.
    pub fn note_bounds(&mut self) {
        let Budget { judge, learned, .. } = &mut self.budget;
        let levels = judge.target().zip(judge.utmost());
        let peak = self.meter.peak();
        learned.offloading.note_bounds(levels.unwrap_or((peak, peak)), judge.ceiling());
    }

    /// An optimizer is about to allocate at least `bytes` of new state.
    pub fn judge_update(&mut self, tape: &mut Tape<B>, bytes: Bytes) -> Done<(), B> {
        if let Iteration::Update(lasting) | Iteration::Failed(lasting) = self.iteration {
            self.iteration = Iteration::Update(lasting + bytes);
        }
        if bytes == Bytes::ZERO {
            return Ok(());
        }
        let verdict = self.budget.judge.judge_update(self.meter.now() + bytes);
        self.raise(tape, verdict)
    }

    fn judge_peak(&mut self, tape: &mut Tape<B>, is_whole: bool) -> Done<(), B> {
        let trace = self.iteration.recorded().map(|it| it.tracer.trace());
        let is_in_doubt = self.budget.learned.autotuning.is_in_doubt();
        let Budget { judge, learned, .. } = &mut self.budget;
        let is_mended = learned.offloading.has_mended(judge.overshoot());
        let verdict = judge.judge(trace, is_in_doubt, is_whole);
        if is_mended && matches!(verdict, Ok(Some(_))) {
            judge.forgive();
            return Ok(());
        }
        let was_trusting = !learned.tiling.distrusts_room;
        learned.tiling.distrusts_room |= matches!(verdict, Ok(Some(_)));
        if learned.tiling.distrusts_room && was_trusting && self.tiling.has_trusted_room {
            judge.forgive();
            return Ok(());
        }
        self.raise(tape, verdict)
    }

    pub fn terms(&self) -> Terms {
        let judge = self.judge();
        let (limit, kind, ceiling) = (judge.limit(), judge.kind(), judge.ceiling());
        Terms { device: self.device.name.clone(), limit, kind, ceiling, offset: judge.offset() }
    }

    /// See [`crate::failures::note_error`].
    pub fn note_error(&mut self, tape: &Tape<B>, stage: Stage) {
        self.totals.note_error(tape, self.meter.now(), stage);
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    /// See [`crate::failures::interrupt`].
    pub fn interrupt(&mut self, tape: &Tape<B>) -> Done<(), B> {
        self.is_interrupted = true;
        let verdict = self.budget.judge.judge_out_of_memory();
        self.raise(tape, verdict)
    }

    fn raise(&self, tape: &Tape<B>, verdict: Verdict) -> Done<(), B> {
        let Some((shortfall, floor)) = verdict.map_err(Error::Plan)? else { return Ok(()) };
        let now = |stage| self.totals.now(tape, self.meter.now(), stage);
        let moment = match shortfall {
            Shortfall::Step => self.totals.peak(tape),
            Shortfall::Update => now(Stage::Update),
            Shortfall::Device => self.totals.error(tape).unwrap_or_else(|| now(Stage::Forward)),
        };
        let stage = match moment.stage {
            Stage::Update if shortfall == Shortfall::Step => Stage::Forward,
            stage => stage,
        };
        let (terms, notes) = (self.terms(), self.totals.notes(&self.tiling));
        let inexact_floor = match shortfall {
            Shortfall::Step if self.is_exact() && !self.tiling.has_untileable => {
                self.judge().inexact_floor(self.tracer().map(Tracer::trace)).map_err(Error::Plan)?
            }
            _ => None,
        };
        let tiled_logits = self.tiling.tiled_logits(self.is_exact());
        let shortage = Shortage { terms, floor, inexact_floor, tiled_logits, moment, stage, notes };
        Err(Error::Budget(Box::new(shortage)))
    }

    /// Ends the step, which has gone as `so_far` says. Unless it `is_complete`, it was cut short.
    pub fn close(
        mut self,
        tape: &mut Tape<B>,
        so_far: Done<(), B>,
        is_complete: bool,
        is_out_of_memory: bool,
    ) -> (Budget, Report, Done<(), B>) {
        if !is_complete && self.iteration.recorded().is_some() {
            self.budget.judge.note_incomplete();
        }
        let verdict = match self.iteration {
            // Some weights may have changed, so even the device's own error has to stand.
            Iteration::Update(_) => so_far,
            _ if is_out_of_memory => {
                self.budget.learned.tiling.distrusts_room = true;
                let verdict = self.budget.judge.judge_out_of_memory();
                self.raise(tape, verdict)
            }
            Iteration::Failed(_) => so_far,
            _ if is_complete => so_far.and_then(|()| {
                self.judge_peak(tape, tape.store().plain_saved_bytes() == Bytes::ZERO)
            }),
            _ => so_far,
        };
        self.end_iteration(!is_complete || self.has_graph_left(tape));
        let (Budget { judge, learned, .. }, peak) = (&mut self.budget, self.meter.peak());
        if !self.totals.is_unrecorded() {
            learned.peak = self.totals.peak(tape);
        }
        let quantized = self.quantizer.as_ref().map(|it| it.summary(tape.backend()));
        let written = learned.offloading.charge_update();
        let transfers = (*learned.offloading.timeline(), written);
        let (summary, costs) =
            self.totals.summary(&self.device, judge, peak, (quantized, &self.tiling), transfers);
        let outcome = (summary, learned.peak.clone());
        let (evidence, floor) = self.budget.judge.close(verdict.is_ok() && is_complete);
        (self.budget, Report::new(outcome, evidence, floor, costs), verdict)
    }
}
