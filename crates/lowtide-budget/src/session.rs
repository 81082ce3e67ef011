//! The owner of a thread's tape, phase, policy and step. All freeing, storing and replaying goes
//! through here, in order with the readings of the meter.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lowtide_plan::{Form, Graph, Locks, Machine, OpId, Replayer, ValueId};
use lowtide_tape::{Backend, Change, HandleId, Makers, ReplayError, Site, Tape};
use lowtide_text::Note;
use lowtide_units::{Bytes, Digest, Nanos};
use rustc_hash::FxHashSet;
use slotmap::SecondaryMap;

use crate::error::{Done, Error};
use crate::fsdp::Units;
use crate::host::HostWork;
use crate::offloading;
use crate::passthrough::Passthrough;
use crate::phase::{Backward, Phase};
use crate::policy::{Policy, Preferences};
use crate::refusals::{self, Refusals, relieve};
use crate::regions::Regions;
use crate::step::Step;
use crate::storing;
use crate::trace::{Signature, Tracer};
use crate::writes::Writes;

/// A forward that follows a plan reads a slow meter at one op in this many.
const OPS_BETWEEN_READINGS: u64 = 8;

static SESSIONS: AtomicU64 = AtomicU64::new(0);

/// What is known of a value beyond its place on the tape.
#[derive(Clone, Copy, Default)]
pub(crate) struct Facts {
    /// The bytes of records and of outside data that its history without gradients keeps alive.
    /// That has to be bounded: an evaluation loop's running total descends from every batch.
    pub trail: Bytes,
    /// It comes from outside, and needs gradients.
    pub is_trained: bool,
    /// The ops that made it leave at most two distinct elements.
    pub is_two_valued: bool,
    /// It could have been stored as bits, but the plan has no use for them.
    pub forgoes_bits: bool,
    /// It is the cast of a weight, as autocast makes for its cache.
    pub is_cast: bool,
    /// No op reads it, so it is of no use as a checkpoint, however large.
    pub is_workspace: bool,
}

/// How many of the user's `keep()` blocks and chunked calls are open.
#[derive(Default)]
pub(crate) struct Depths {
    pub keep: u32,
    pub chunks: u32,
}

/// One thread's budgets and checkpoints.
pub struct Session<B: Backend> {
    pub(crate) tape: Tape<B>,
    pub(crate) step: Option<Box<Step<B>>>,
    pub(crate) regions: Regions,
    pub(crate) units: Units,
    pub(crate) depths: Depths,
    pub(crate) preferences: Preferences,
    pub(crate) customs: crate::custom::Customs,
    pub(crate) facts: SecondaryMap<ValueId, Facts>,
    pub(crate) refusals: Refusals<B::Error>,
    /// No other session has the same.
    serial: u64,
    phase: Phase,
    replayer: Replayer,
    writes: Writes,
    /// Sites that failed to replay outside any budget.
    distrusted: FxHashSet<Site>,
}

impl<B: Backend> Session<B> {
    /// A session with nothing on record.
    pub fn new(backend: B) -> Self {
        let (step, regions, units, depths, preferences, facts) = Default::default();
        let (replayer, writes, distrusted) = Default::default();
        let (tape, phase) = (Tape::new(backend), Phase::Idle);
        Session {
            tape,
            step,
            regions,
            units,
            depths,
            preferences,
            customs: Default::default(),
            facts,
            refusals: Refusals::new(None),
            serial: SESSIONS.fetch_add(1, Relaxed),
            phase,
            replayer,
            writes,
            distrusted,
        }
    }

    /// The backend.
    pub fn backend(&mut self) -> &mut B {
        self.tape.backend()
    }

    /// The tape, to look at.
    pub fn tape(&self) -> &Tape<B> {
        &self.tape
    }

    /// For noting which op runs.
    pub fn makers(&mut self) -> &mut Makers {
        self.tape.makers_mut()
    }

    /// Whether a budget's block is open.
    pub fn in_step(&self) -> bool {
        self.step.is_some()
    }

    /// Whether a backward has begun and not ended.
    pub fn in_backward(&self) -> bool {
        self.phase.backward().is_some()
    }

    /// Whether one has that builds no graph.
    pub fn in_plain_backward(&self) -> bool {
        self.phase.backward().is_some_and(|it| !it.request.creates_graph)
    }

    /// Whether ops are being recorded.
    pub fn is_recording(&self) -> bool {
        self.phase.is_recording()
    }

    /// The iteration in progress, if it is going unrecorded.
    pub fn passthrough(&self) -> Option<&Passthrough> {
        self.step.as_ref()?.passthrough()
    }

    /// Whether it is.
    pub fn is_passing_through(&self) -> bool {
        self.passthrough().is_some()
    }

    /// Ends a passthrough that has outgrown its precedent. It asks for the `newest_node`.
    pub(crate) fn review_passthrough(
        &mut self,
        newest_node: impl FnOnce() -> Result<u64, B::Error>,
    ) -> Done<(), B> {
        let has_spilled = self.is_passing_through() && offloading::is_anything_away(self);
        if let Some(step) = self.step.as_mut().filter(|step| step.is_passing_through()) {
            step.sample(&mut self.tape)?;
            step.review_passthrough(newest_node()?, has_spilled);
        }
        Ok(())
    }

    /// Frees everything that can be, however small and however much room there is.
    pub fn set_force_replay(&mut self, force_replay: bool) {
        self.preferences.set_force_replay(force_replay);
    }

    /// Adds a remark to the open step's report.
    pub fn note(&mut self, note: Note) {
        if let Some(step) = self.step.as_mut() {
            step.note(note)
        }
    }

    /// Waits for the device's comparisons so far, and raises if one failed.
    pub fn settle_checksums(&mut self) -> Done<(), B> {
        offloading::settle_transfers(self)?;
        self.tape.settle(!self.in_backward()).map_err(|error| self.distrust(error))
    }

    /// Autograd has let go of a handle. `was_written`: backward wrote into the tensor that it got.
    pub fn release_handle(&mut self, id: HandleId, was_written: bool) -> Done<(), B> {
        let value = self.tape.saved().get(id).and_then(|handle| handle.value);
        if let Some(step) = self.step.as_mut().filter(|_| value.is_some()) {
            step.note_node_ending(self.tape.graph());
        }
        let sampled = if value.is_some() { self.sample() } else { Ok(None) };
        self.tape.release_handle(id, was_written);
        if let Some(value) = value {
            self.review(value)?;
            self.poll(false)?;
        }
        if !self.is_recording() && self.tape.saved().count() == 0 {
            self.tape.forget_unsaved(|id| self.regions.is_input(id));
        }
        if value.is_some() { sampled.and_then(|_| self.resume()) } else { Ok(()) }
    }

    pub(crate) fn policy(&self) -> Policy<'_, B> {
        let (step, backward) = (self.step.as_deref(), self.phase.backward());
        Policy::new(step, &self.tape, &self.regions, backward, &self.preferences)
    }

    pub(crate) fn facts(&self, id: ValueId) -> Facts {
        self.facts.get(id).copied().unwrap_or_default()
    }

    pub(crate) fn tracer_mut(&mut self) -> Option<&mut Tracer> {
        self.step.as_mut()?.tracer_mut()
    }

    /// Whether the user has asked for the running code to be recomputed, as a region or a chunk.
    pub(crate) fn in_region(&self) -> bool {
        self.regions.depth() > 0 || self.depths.chunks > 0
    }

    pub(crate) fn trusts(&self, site: Site) -> bool {
        let learned = self.step.as_ref().map(|step| &step.learned().distrusted);
        !learned.into_iter().chain([&self.distrusted]).any(|it| it.contains(&site.in_any_layer()))
    }

    /// Sees to it that the ops at fault are kept from now on.
    pub(crate) fn distrust(&mut self, error: ReplayError<B::Error>) -> Error<B::Error> {
        match (error, &mut self.step) {
            (ReplayError::Backend(error), _) => Error::Backend(error),
            (ReplayError::Mismatch(failure, sites), step) => {
                let learned = step.as_mut().map(|step| &mut step.learned_mut().distrusted);
                learned.unwrap_or(&mut self.distrusted).extend(sites);
                Error::Replay(failure)
            }
        }
    }

    /// Starts to record: an op needs gradients, or a checkpoint region opens.
    pub(crate) fn start_recording(&mut self) -> Done<(), B> {
        if self.is_recording() {
            return Ok(());
        }
        self.phase.set_recording(true);
        if let Some(step) = self.step.as_mut() {
            step.end_passthrough()
        }
        if self.tape.store().plain_saved_bytes() == Bytes::ZERO {
            self.preferences.forget_sizes();
        }
        self.begin_iteration()
    }

    /// Stops recording and lets go of what nothing saved depends on. Otherwise a running total of
    /// losses would keep every batch alive.
    pub(crate) fn stop_recording(&mut self) -> Done<(), B> {
        self.phase.set_recording(false);
        self.writes = Writes::default();
        let polled = self.poll(true);
        self.tape.forget_unsaved(|id| self.regions.is_input(id));
        self.trace_changes();
        polled
    }

    pub(crate) fn backward(&mut self) -> Option<&mut Backward> {
        self.phase.backward_mut()
    }

    /// Begins a backward or, with `None`, ends one and returns it.
    pub(crate) fn set_backward(&mut self, backward: Option<Backward>) -> Option<Box<Backward>> {
        let is_recording = self.is_recording();
        let next = backward.map_or(Phase::Idle, |it| Phase::Backward(Box::new(it)));
        let earlier = std::mem::replace(&mut self.phase, next);
        self.phase.set_recording(is_recording);
        self.revise_expected_ops();
        if let Phase::Backward(backward) = earlier { Some(backward) } else { None }
    }

    /// In backward, only a checkpoint's ops may read a live tensor. The loss would keep all its history.
    pub(crate) fn revise_expected_ops(&mut self) {
        self.tape.set_expects_ops(!self.in_backward() || self.regions.depth() > 0);
    }

    pub(crate) fn begin_iteration(&mut self) -> Done<(), B> {
        if self.step.as_ref().is_some_and(|step| !step.is_in_iteration()) {
            self.end_event(false)?;
            offloading::open_windows(self)?;
            self.observe()?;
            let (may_offload, is_offloading) =
                (offloading::may_move(self), offloading::is_offloading(self));
            if let Some(step) = self.step.as_mut() {
                step.begin_recording(self.preferences.forces_replay(), may_offload, is_offloading);
                step.tracer_mut().into_iter().for_each(|it| it.traits().session = self.serial);
            }
        }
        Ok(())
    }

    /// See [`Step::observe`].
    pub(crate) fn observe(&mut self) -> Done<(), B> {
        self.step.as_mut().map_or(Ok(()), |step| step.observe(&mut self.tape).map(drop))
    }

    /// See [`Step::sample`].
    pub(crate) fn sample(&mut self) -> Done<Option<Bytes>, B> {
        self.step.as_mut().map_or(Ok(None), |step| step.sample(&mut self.tape))
    }

    /// Finishes measuring the present event, and takes over what its user has let go. That is all
    /// of it only if it `is_thorough`.
    pub(crate) fn end_event(&mut self, is_thorough: bool) -> Done<(), B> {
        self.distrust_reckoning();
        self.close_event(is_thorough)
    }

    /// The same before an op. The tape sees what a forward allocates, so a slow meter can wait.
    pub(crate) fn end_event_before_op(&mut self) -> Done<(), B> {
        let is_due = self.tape.makers().clock().is_multiple_of(OPS_BETWEEN_READINGS);
        if is_due || self.in_backward() || !self.is_recording() {
            self.distrust_reckoning();
        }
        self.close_event(false)
    }

    /// Code that is not lowtide's has run, and the meter has to be read afresh.
    pub(crate) fn distrust_reckoning(&mut self) {
        self.step.iter_mut().for_each(|step| step.meter_mut().distrust_reckoning());
    }

    fn close_event(&mut self, is_thorough: bool) -> Done<(), B> {
        let allowance = self.policy().allowance();
        self.step.as_mut().map_or(Ok(()), |step| step.end_event(&mut self.tape, allowance))?;
        self.poll(is_thorough)
    }

    /// One with a `signature` is a fixed event.
    pub(crate) fn begin_event(
        &mut self,
        signature: Option<Signature>,
        may_replay: bool,
    ) -> Done<(), B> {
        self.trace_changes();
        self.step
            .as_mut()
            .map_or(Ok(()), |step| step.begin_event(&mut self.tape, signature, may_replay))
    }

    /// The user's code goes on: in a new event, if a plan could free something before it.
    pub(crate) fn resume(&mut self) -> Done<(), B> {
        match self.tracer_mut().is_some_and(|tracer| tracer.has_releases()) {
            true => self.begin_event(None, false),
            false => self.observe(),
        }
    }

    /// Makes room for the present event's own work, and starts to measure it.
    pub(crate) fn reserve(&mut self, work: Digest, growth: Bytes, is_trial: bool) -> Done<(), B> {
        if is_trial {
            // What it asks for is unknown, and inside it nothing can leave or be spilled.
            offloading::send_unrecorded(self, Bytes::MAX)?;
        }
        let scaled = self.step.as_ref().map_or(growth, |it| it.scaled_growth(work));
        let (room, sure) = self.step.as_ref().map_or((growth, growth), |it| it.doubt(work, growth));
        let (growth, room) = (growth.max(scaled), room.max(scaled));
        offloading::offload_if_short(self, room, sure)?;
        self.evict_for(room)?;
        refusals::forestall_refusals(self)?;
        if let Some(step) = self.step.as_mut() {
            step.begin_work(self.tape.graph(), work, growth, is_trial)
        }
        Ok(())
    }

    /// An estimate that does not fit may still be too cautious, so the work goes ahead regardless.
    pub(crate) fn make_room(&mut self, need: Bytes) -> Done<(), B> {
        offloading::offload_if_short(self, need, need)?;
        self.evict_for(need)
    }

    pub(crate) fn evict_for(&mut self, need: Bytes) -> Done<(), B> {
        self.with_replayer(|replayer, session| replayer.make_room(session, need)).map(drop)
    }

    pub(crate) fn restore(&mut self, values: &[ValueId]) -> Done<(), B> {
        self.restore_with(values, &[])
    }

    /// Restores `needs` and, unless the device refuses, the values that are wanted `early`. A replay
    /// cannot free what it has made or has yet to read, so after a refusal it starts again.
    pub(crate) fn restore_with(&mut self, needs: &[ValueId], early: &[ValueId]) -> Done<(), B> {
        let restore = |it: &mut Self, values: &[ValueId]| {
            it.with_replayer(|replayer, session| replayer.restore(session, values))
        };
        let mut done = match early {
            [] => restore(self, needs),
            _ => restore(self, &[needs, early].concat()),
        };
        // First with a lower aim, and then with nothing kept.
        for attempts in [0, u32::MAX] {
            if done.as_ref().is_err_and(|error| refusals::is_refused(self, error)) {
                done = relieve(self, Bytes::ZERO, attempts).and_then(|_| restore(self, needs));
            }
        }
        done
    }

    /// The replayer cannot be borrowed from the session that it drives.
    fn with_replayer<T>(&mut self, work: impl FnOnce(&mut Replayer, &mut Self) -> T) -> T {
        let mut replayer = std::mem::take(&mut self.replayer);
        let result = work(&mut replayer, self);
        self.replayer = replayer;
        result
    }

    /// Makes roots of `values`, which may be absent.
    pub(crate) fn restore_as_roots(&mut self, values: &[ValueId]) -> Done<(), B> {
        self.restore(values)?;
        values.iter().for_each(|&id| self.tape.locks().lock(id));
        values.iter().for_each(|&id| self.tape.make_root(id));
        for &id in values {
            self.tape.locks().unlock(id);
            self.tape.reclaim(id);
        }
        Ok(())
    }

    /// Before a visible write to a root: sees to it that no replay will read the new bytes.
    /// Returns whether that made other values roots.
    pub(crate) fn protect(&mut self, root: ValueId) -> Done<bool, B> {
        // This unlinks a copy, which is then out of the write's way.
        self.tape.invalidate(root);
        // A captured write happens later, unseen, and is left to the checksums.
        if !self.tape.store().is_exposed(root) || self.tape.is_capturing(root)? {
            return Ok(false);
        }
        let is_recording = self.is_recording();
        match self.writes.descendants_to_keep(self.tape.store(), &self.units, root, is_recording) {
            Some(descendants) => self.restore_as_roots(&descendants).map(|()| true),
            None => {
                let bytes = self.tape.graph()[root].bytes();
                self.make_room(bytes)?;
                // Making room may have made roots of all that read it.
                let copy = |it: &mut Self| match it.tape.graph().contains(root) {
                    true => Ok(it.tape.copy_root(root)?),
                    false => Ok(()),
                };
                refusals::insist(self, bytes, copy, |_| true).map(|()| false)
            }
        }
    }

    /// The running code is about to read or save `id`, which may have left its sharded unit.
    pub(crate) fn apply_barrier(&mut self, id: ValueId) {
        if !self.units.may_replay(id, self.units.current()) && !self.tape.store().is_root(id) {
            self.tape.make_root(id);
        }
    }

    /// What a plan is charged for the checksums of `id`, on the device and on the host.
    pub(crate) fn checksum_cost(&self, id: ValueId) -> Nanos {
        self.checksum_kernels(id).map_or(Nanos::ZERO, |it| it + self.host_cost(HostWork::CHECK))
    }

    /// `None` if a smaller form's checksums stand for those of `id`.
    fn checksum_kernels(&self, id: ValueId) -> Option<Nanos> {
        let step = self.step.as_ref().filter(|_| self.tape.forms().proven_copy_of(id).is_none())?;
        Some(step.device().checksum_cost(self.tape.graph()[id].bytes()))
    }

    pub(crate) fn host_cost(&self, work: HostWork) -> Nanos {
        work.nanos(self.step.as_ref().is_none_or(|step| step.device().is_synchronous()))
    }

    pub(crate) fn poll(&mut self, is_full: bool) -> Done<(), B> {
        let released = self.tape.poll(is_full)?;
        let offloaded = released.iter().try_for_each(|&id| offloading::offload_released(self, id));
        self.trace_changes();
        offloaded?;
        for id in released {
            if self.step.is_some() && self.tape.graph().contains(id) {
                storing::offer_forms(self, id)?;
            }
            self.review(id)?;
        }
        Ok(())
    }

    fn trace_changes(&mut self) {
        for mut change in self.tape.take_changes() {
            if let Change::Released(id) = change
                && self.tape.store().is_plannable(id)
            {
                if let Some(step) = self.step.as_mut() {
                    step.note_release(self.tape.graph()[id].bytes())
                }
                if !self.tape.store().is_root(id) && self.policy().must_free(id) {
                    change = Change::Lost(id);
                }
            }
            if let Some(tracer) = self.tracer_mut() {
                tracer.note_change(change)
            }
        }
    }

    /// Forgets or frees a value, unless there is a reason to keep it.
    pub(crate) fn review(&mut self, id: ValueId) -> Done<(), B> {
        self.tape.reclaim(id);
        match self.tape.store().may_free(id) && !self.policy().keeps_when_idle(id) {
            true => refusals::free(self, id),
            false => Ok(()),
        }
    }

    /// Frees a value that can be made again. If it has an exact form and there is room, that is
    /// stored first.
    pub(crate) fn try_free(&mut self, id: ValueId) -> Done<(), B> {
        let forms = self.tape.forms();
        let copy = forms.exact_copy_of(id).map(|(copy, _)| copy);
        if let Some((tensor, Form::Fp8)) = forms.tensor_of(id)
            && let Some(quantizer) = self.step.as_mut().and_then(|step| step.quantizer.as_mut())
            && !forms.was_approximated(tensor)
        {
            quantizer.count(&self.tape, tensor, false);
        }
        if let Some(copy) = copy
            && !self.tape.is_capturing(id)?
        {
            self.if_room(self.tape.graph()[copy].bytes(), |tape| tape.store_exact(id))?;
            self.observe()?;
        }
        if !self.tape.store().is_root(id) {
            self.tape.free(id)?;
        }
        copy.filter(|&copy| self.tape.store().may_free(copy))
            .map_or(Ok(()), |copy| self.review(copy))
    }

    /// Does `work`, which takes `bytes` and is not needed, if the limit and the device have room.
    pub(crate) fn if_room<T>(
        &mut self,
        bytes: Bytes,
        work: impl FnOnce(&mut Tape<B>) -> Result<T, B::Error>,
    ) -> Done<Option<T>, B> {
        let fits = |step: &Step<B>| !step.judge().is_passed_by(step.meter().now() + bytes);
        if self.refusals.is_relieving() || !self.step.as_deref().is_some_and(fits) {
            return Ok(None);
        }
        match work(&mut self.tape).map_err(Error::Backend) {
            Err(error) if refusals::is_refused(self, &error) => Ok(None),
            done => done.map(Some),
        }
    }
}

impl<B: Backend> Machine for Session<B> {
    type Error = Error<B::Error>;

    fn graph(&self) -> &Graph {
        self.tape.graph()
    }

    fn locks(&mut self) -> Locks<'_> {
        self.tape.locks()
    }

    fn excess(&mut self, need: Bytes) -> Done<Bytes, B> {
        self.observe()?;
        // Whoever asks is about to evict, and these go first.
        offloading::send_unrecorded_if_short(self, need)?;
        let relief = self.step.as_ref().and_then(|step| self.refusals.excess(step.meter().now()));
        Ok(relief.unwrap_or_else(|| self.policy().excess(need)))
    }

    fn distance(&self, id: ValueId) -> Option<u64> {
        self.policy().distance(id)
    }

    fn worth_keeping(&self, id: ValueId) -> bool {
        self.policy().worth_keeping(id)
    }

    fn evict(&mut self, id: ValueId) -> Done<(), B> {
        if self.worth_keeping(id)
            && let Some(step) = &mut self.step
        {
            step.note_eviction();
            storing::quantize_if_cheaper(self, id)?;
        }
        refusals::free(self, id)
    }

    fn run(&mut self, op: OpId, consumed: &[ValueId]) -> Done<(), B> {
        let growth = self.tape.graph()[op].growth;
        offloading::offload_if_short(self, growth, growth)?;
        offloading::fetch_inputs(self, op)?;
        offloading::note_work(self, self.tape.graph()[op].cost);
        let graph = self.tape.graph();
        let forms = self.tape.forms();
        let is_load = graph[op].results().any(|id| forms.exact_copy_of(id).is_some());
        let mut work = HostWork { conversions: 2 * u64::from(is_load), ..HostWork::REPLAY };
        let saved = graph[op].results().filter(|&id| self.tape.store().is_saved(id));
        let checksums = saved.filter_map(|id| self.checksum_kernels(id));
        let checksums = checksums.inspect(|_| work.add(HostWork::CHECK)).sum();
        if let Some(step) = self.step.as_mut() {
            step.note_replay(graph, graph[op].cost, checksums, work)
        }
        if let Some(backward) = self.phase.backward_mut() {
            backward.replayed.extend(graph[op].results().filter(|&id| !graph[id].is_resident()));
        }
        let replay =
            |it: &mut Self| it.tape.replay(op, consumed).map_err(|error| it.distrust(error));
        let has_inputs = |it: &Self| consumed.iter().all(|&id| it.tape.graph()[id].is_resident());
        refusals::insist(self, graph[op].growth, replay, has_inputs)?;
        self.observe()?;
        // Outside a backward, no later moment is sure to come.
        if self.in_backward() || self.tape.is_settled() { Ok(()) } else { self.settle_checksums() }
    }
}
