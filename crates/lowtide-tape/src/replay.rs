//! The tape as a [`Machine`]: what it keeps, how it runs an op again, and whom it blames.

use lowtide_plan::{Graph, Machine, OpId, Residence, ValueId};
use lowtide_text::{ReplayCause, ReplayFailure};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::backend::{Backend, Done, Error, Site, Verdict};
use crate::tape::Tape;
use crate::values::Origin;

/// The distance to a handle that this backward has passed, or will never reach.
const FAR: u64 = 1 << 30;
/// The search for suspects stops after this many ops.
const MOST_SUSPECTS: usize = 64;

/// Who may be at fault for a wrong value: its producer first.
struct Blame {
    suspects: SmallVec<[Site; 4]>,
    /// Other readers of the suspects' inputs. If an input was changed, they are wrong too.
    bystanders: SmallVec<[Site; 4]>,
}

/// Comparisons that an asynchronous device has yet to report. By then the records may be gone.
pub(crate) struct Unsettled<B: Backend> {
    pending: Vec<B::Pending>,
    blames: Vec<Blame>,
    /// The first replayed op that read a tensor with a new version number.
    modified: Option<Blame>,
}

impl<B: Backend> Default for Unsettled<B> {
    fn default() -> Self {
        Unsettled { pending: Vec::new(), blames: Vec::new(), modified: None }
    }
}

impl<B: Backend> Machine for Tape<B> {
    type Error = Error<B::Error>;

    fn graph(&self) -> &Graph {
        &self.graph
    }

    fn graph_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }

    fn excess(&mut self, need: u64) -> Done<u64, B> {
        self.excess_bytes(need)
    }

    fn distance(&self, id: ValueId) -> Option<u64> {
        if self.entries[id].rounded.is_some() {
            return None;
        }
        let now = self.backward.as_ref().map_or(self.graph.next_position(), |it| it.position);
        let entry = &self.entries[self.user_of(id)];
        match entry.waiting.partition_point(|&(_, position)| position <= now) {
            0 => entry.is_saved().then_some(FAR),
            reachable => Some(now - entry.waiting[reachable - 1].1),
        }
    }

    fn worth_keeping(&self, id: ValueId) -> bool {
        if let Some(keeps) = self.plan_keeps(id) {
            return keeps;
        }
        let entry = &self.entries[self.user_of(id)];
        let unpacking = self.backward.as_ref().and_then(|backward| backward.handle);
        let in_scope = entry.region.is_none_or(|span| unpacking.is_some_and(|h| span.contains(h)));
        // A value with several readers, such as a residual stream, makes a good checkpoint.
        let is_fork = self.graph[id].readers().len() >= 2 && self.is_pressed();
        // A nested region's input has done its work once that region has been replayed.
        let whole_from = self.backward.as_ref().filter(|_| entry.replayed).map(|it| it.whole_from);
        let is_earlier = |op: OpId| whole_from.is_none_or(|start| self.graph[op].position < start);
        let is_input = entry.boundary && self.graph[id].readers().any(is_earlier);
        in_scope && (!entry.waiting.is_empty() || is_input || is_fork)
    }

    fn release(&mut self, id: ValueId) -> Done<(), B> {
        if self.worth_keeping(id)
            && let Some(block) = &mut self.block
        {
            block.note_eviction();
            self.round_if_cheaper(id)?;
        }
        self.drop_value(id)
    }

    fn run(&mut self, op: OpId, consumed: &[ValueId]) -> Done<(), B> {
        let inputs = self.graph[op].inputs.clone();
        let mut writable = SmallVec::<[B::Buffer; 1]>::new();
        for input in &inputs {
            self.check_input(op, input.value)?;
            if consumed.contains(&input.value) {
                self.checksum_if_saved(input.value)?;
                writable.extend(self.vacate(input.value));
            } else if input.overwritten {
                writable.push(self.backend.copy(resident(&self.entries[input.value].buffer))?);
            }
        }
        let mut next_writable = writable.iter();
        let buffers: SmallVec<[&B::Buffer; 4]> = inputs
            .iter()
            .map(|input| match input.overwritten {
                true => next_writable.next().expect("one for each overwritten input"),
                false => resident(&self.entries[input.value].buffer),
            })
            .collect();
        let fresh = self.backend.run(&self.recipes[&op].call, &buffers)?;
        drop(buffers);
        self.count_replay(op)?;

        let outputs = self.graph[op].outputs.clone();
        if writable.len() + fresh.len() < outputs.len() {
            return Err(self.fail(ReplayCause::Checksum, self.blame(op)));
        }
        for (output, buffer) in outputs.into_iter().zip(writable.into_iter().chain(fresh)) {
            if let Some(id) = output.filter(|&id| !self.graph[id].is_resident()) {
                self.verify(op, id, &buffer)?;
                self.adopt_replayed(id, buffer);
            }
        }
        Ok(())
    }
}

fn resident<T>(buffer: &Option<T>) -> &T {
    buffer.as_ref().expect("the replayer makes inputs resident first")
}

impl<B: Backend> Tape<B> {
    /// Bits are needed when their mask is, and FP8 codes when their exact value is.
    fn user_of(&self, id: ValueId) -> ValueId {
        if let Some(exact) = self.entries[id].rounds.and_then(|it| self.resolve(it)) {
            return exact;
        }
        let unpack = self.graph[id].readers().next().filter(|_| self.entries[id].is_bits);
        unpack.and_then(|op| self.graph[op].results().next()).unwrap_or(id)
    }

    /// Whether to hold on to a private value while no replay is running.
    pub(crate) fn keeps_when_idle(&self, id: ValueId) -> bool {
        let entry = &self.entries[id];
        let just_used = entry.waiting.is_empty() && !entry.served.is_empty();
        match &self.backward {
            // Its last handle is about to go, so a checksum would be wasted.
            Some(backward) if just_used && !backward.retains_graph => true,
            Some(_) if just_used => self.plan_keeps(id).unwrap_or(!entry.replayed),
            None if self.force_replay => false,
            // The region's end would drop it too, but by then it has left the processor's cache.
            None if self.is_in_open_region(id) => false,
            // Nothing else is as cheap to drop.
            None if entry.packed.is_some() && self.is_pressed() && !self.follows_plan() => false,
            _ => self.worth_keeping(id),
        }
    }

    /// A new version number may only mean new metadata, so it is left to the checksum to decide.
    fn check_input(&mut self, op: OpId, id: ValueId) -> Done<(), B> {
        let entry = &self.entries[id];
        if self.graph[id].residence() != Residence::Shared {
            return Ok(());
        }
        let Some(cause) = self.backend.changed(resident(&entry.buffer))? else { return Ok(()) };
        let blame = || Blame {
            suspects: SmallVec::from_slice(&[self.recipes[&op].site]),
            bystanders: self.graph[id].readers().map(|op| self.recipes[&op].site).collect(),
        };
        if cause == ReplayCause::InputResized {
            return Err(self.fail(cause, blame()));
        }
        self.unsettled.modified.get_or_insert_with(blame);
        Ok(())
    }

    fn adopt_replayed(&mut self, id: ValueId, buffer: B::Buffer) {
        let key = self.backend.key(&buffer);
        self.links.insert(key, id);
        let entry = &mut self.entries[id];
        (entry.buffer, entry.key, entry.replayed) = (Some(buffer), Some(key), true);
        self.set_residence(id, Residence::Private);
        let value = self.reference(id);
        if let Some(backward) = &mut self.backward {
            backward.replayed.push(value);
        }
    }

    fn verify(&mut self, op: OpId, id: ValueId, buffer: &B::Buffer) -> Done<(), B> {
        let entry = &self.entries[id];
        let Some(expected) = entry.checksum.as_ref().filter(|_| entry.is_checked()) else {
            return Ok(());
        };
        match self.backend.verify(buffer, expected)? {
            Verdict::Same => Ok(()),
            Verdict::Different => Err(self.fail(ReplayCause::Checksum, self.blame(op))),
            Verdict::Later(pending) => {
                self.unsettled.blames.push(self.blame(op));
                self.unsettled.pending.push(pending);
                if self.backward.is_none() { self.settle_checksums() } else { Ok(()) }
            }
        }
    }

    /// Waits for the device's comparisons so far, and raises if one failed.
    pub fn settle_checksums(&mut self) -> Done<(), B> {
        let Unsettled { pending, mut blames, modified } = std::mem::take(&mut self.unsettled);
        let mismatch =
            if pending.is_empty() { None } else { self.backend.first_mismatch(&pending)? };
        // It may yet explain a mismatch later in this backward.
        self.unsettled.modified = modified.filter(|_| mismatch.is_some() || self.in_backward());
        match mismatch {
            Some(index) => Err(self.fail(ReplayCause::Checksum, blames.swap_remove(index))),
            None => Ok(()),
        }
    }

    /// `op` and the replayed ops before it, back to values that a checksum has vouched for.
    fn blame(&self, op: OpId) -> Blame {
        let mut blame = Blame { suspects: SmallVec::new(), bystanders: SmallVec::new() };
        let mut ops = SmallVec::<[OpId; 8]>::from_slice(&[op]);
        while let Some(&op) = ops.get(blame.suspects.len()).filter(|_| ops.len() < MOST_SUSPECTS) {
            blame.suspects.push(self.recipes[&op].site);
            for id in self.graph[op].operands() {
                let entry = &self.entries[id];
                let vouched = entry.replayed && entry.checksum.is_some() && entry.is_checked();
                if !vouched && entry.origin != Origin::Copied {
                    let others = self.graph[id].readers().filter(|&other| other != op);
                    let others = others.take(MOST_SUSPECTS);
                    blame.bystanders.extend(others.map(|other| self.recipes[&other].site));
                }
                let producer = self.graph[id].producer().filter(|_| entry.replayed && !vouched);
                if let Some(producer) = producer.filter(|producer| !ops.contains(producer)) {
                    ops.push(producer);
                }
            }
        }
        blame
    }

    /// Builds the error, and sees to it that the ops at fault are kept from now on.
    fn fail(&mut self, cause: ReplayCause, blame: Blame) -> Error<B::Error> {
        let (cause, blame) =
            match self.unsettled.modified.take().filter(|_| cause == ReplayCause::Checksum) {
                Some(mut modified) => {
                    modified.bystanders.extend(blame.suspects);
                    (ReplayCause::InputModified, modified)
                }
                None => (cause, blame),
            };
        let sites = blame.suspects.iter().chain(&blame.bystanders).map(|site| site.in_any_layer());
        match &mut self.block {
            Some(block) => block.budget.distrusted.extend(sites),
            None => self.distrusted.extend(sites),
        }
        let mut seen = FxHashSet::default();
        let distinct = blame.suspects.iter().filter(|site| seen.insert(site.in_any_layer()));
        let mut suspects: Vec<_> = distinct.map(|&site| self.backend.describe(site)).collect();
        let site = suspects.remove(0);
        Error::Replay(Box::new(ReplayFailure { cause, site, suspects }))
    }
}
