//! Records one forward op: [`Tape::before_op`], then the op itself, then [`Tape::after_op`].

use lowtide_plan::{Input, NewOp, Residence, ValueId};
use smallvec::SmallVec;

use crate::backend::{Backend, DeviceTag, Done, Site, StorageKey};
use crate::block::Block;
use crate::episode::Mark;
use crate::forecast::digest;
use crate::rules::Values;
use crate::tape::{Recipe, Tape};
use crate::tuning::Search;
use crate::values::{Entry, Origin};

/// Outside tensors up to this size are copied when read, so that later writes cannot matter.
const SMALL_ROOT: u64 = 64 << 10;
/// A model has too many frozen weights to copy any but the smallest.
const SMALL_WEIGHT: u64 = 16 << 10;

/// What the record of one op takes, roughly.
const RECORD_BYTES: u64 = 1 << 10;
/// A result that is small, or small beside its trail, is kept if it would have a longer [`Entry::trail`] than this.
const LONGEST_TRAIL: u64 = 256 << 10;

/// What an op does to a storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Reads it.
    Read,
    /// May read and write it.
    Write,
    /// Sets every byte without reading any.
    Overwrite,
}

/// One distinct storage among an op's arguments.
pub struct Operand<B: Backend> {
    /// Which storage.
    pub key: StorageKey,
    /// Its size.
    pub bytes: u64,
    /// Where it is.
    pub device: DeviceTag,
    /// What the op does to it.
    pub access: Access,
    /// A tensor that refers to it.
    pub tensor: B::Tensor,
}

/// An op that is about to run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Intent {
    /// Equal for calls of one operator on the same shapes.
    pub signature: u64,
    /// The operator, and how large its operands are.
    pub mark: Mark,
    /// Where it was called.
    pub site: Site,
    /// As far as the backend knows, running it again gives the same bytes.
    pub replayable: bool,
    /// It allocates without writing, and takes at most a shape from its arguments.
    pub blank: bool,
    /// What it does to the number of distinct elements in what it overwrites.
    pub values: Values,
    /// It makes new storages.
    pub returns_fresh: bool,
    /// The sizes of those depend on the data.
    pub data_dependent: bool,
    /// The sequence number of the newest autograd node, or 0 if it was not asked for.
    pub node: u64,
    /// It runs inside a custom Function, on a device where a checksum can be read at once.
    pub watched: bool,
    /// The user has turned gradients off.
    pub is_no_grad: bool,
    /// None of its inputs needs gradients, and it is not part of a custom Function.
    pub is_constant: bool,
    /// It casts a weight, as autocast does for its cache.
    pub casts_weight: bool,
    /// What it saves is hidden from the tape, by a custom Function or by other hooks.
    pub hidden: bool,
    /// It is a whole compiled region, whose inputs make good checkpoints even if nobody saves them.
    pub compiled: bool,
    /// Whether it may try out kernels.
    pub search: Search,
    /// Only the thread that ran it is sure to choose the same kernel again.
    pub is_thread_bound: bool,
    /// Its derivative is still close if what it saves is rounded; `None` if that was not asked.
    pub tolerates_rounding: Option<bool>,
}

/// A storage that an op made.
pub struct Fresh<B: Backend> {
    /// The storage.
    pub buffer: B::Buffer,
    /// Its size.
    pub bytes: u64,
    /// Where it is.
    pub device: DeviceTag,
    /// Another run would give the same in every byte.
    pub repeatable: bool,
    /// Its type has only two values.
    pub is_boolean: bool,
}

/// An op that has run.
pub struct Ran<B: Backend> {
    /// How to run it again, if that is possible.
    pub call: Option<B::Call>,
    /// What it made.
    pub fresh: SmallVec<[Fresh<B>; 2]>,
    /// What it took, in nanoseconds.
    pub cost: u64,
}

/// An op between [`Tape::before_op`] and [`Tape::after_op`]. Its inputs are locked.
#[must_use]
pub struct Pending {
    intent: Intent,
    /// One for each operand, if the op is to be recorded.
    inputs: Option<SmallVec<[Input; 3]>>,
    /// The values that the op overwrites and that could be made again.
    written: SmallVec<[ValueId; 1]>,
    growth: u64,
}

impl Pending {
    /// Whether [`Ran::call`] is of any use.
    pub fn wants_call(&self) -> bool {
        self.inputs.is_some()
    }

    fn locked(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.inputs.iter().flatten().map(|input| input.value).chain(self.written.iter().copied())
    }
}

impl<B: Backend> Tape<B> {
    /// Makes room for an op and protects history from its writes. `estimate` is asked for the
    /// op's growth if that matters and has not been measured.
    pub fn before_op(
        &mut self,
        intent: Intent,
        operands: &[Operand<B>],
        estimate: impl FnOnce(&mut B) -> Result<u64, B::Error>,
    ) -> Done<Pending, B> {
        self.close_step()?;
        for operand in operands {
            if let Some(&id) = self.links.get(&operand.key) {
                let id = self.confirm(id)?;
                self.entries[id].as_made.take_if(|_| !intent.watched);
                self.entries[id].boundary |= intent.compiled && !self.is_root(id);
                self.fence(id);
                if let Entry { origin: Origin::Made, buffer: Some(buffer), .. } = &self.entries[id]
                {
                    self.backend.note_use(buffer, operand.access != Access::Read)?;
                }
            }
        }
        self.protect_from(operands)?;
        let mut pending = Pending { intent, inputs: None, written: SmallVec::new(), growth: 0 };
        let mut replayable = intent.replayable && self.may_record(intent.site);
        for operand in operands.iter().filter(|operand| operand.access != Access::Read) {
            match self.links.get(&operand.key) {
                Some(&id) if !self.is_root(id) => pending.written.push(id),
                // As batch norm does: the new results replay against a copy of the old contents.
                _ => replayable &= intent.returns_fresh && operand.bytes <= SMALL_ROOT,
            }
        }
        pending.written.iter().for_each(|&id| self.graph.lock(id));
        pending.inputs = replayable.then(SmallVec::new);
        match self.prepare(&mut pending, operands, estimate) {
            Ok(()) => Ok(pending),
            Err(error) => {
                self.unlock_inputs(&pending);
                Err(error)
            }
        }
    }

    fn may_record(&self, site: Site) -> bool {
        let site = site.in_any_layer();
        let distrusted = self.distrusted.contains(&site)
            || self.block.as_ref().is_some_and(|block| block.budget.distrusted.contains(&site));
        self.recording && self.keep_depth == 0 && !distrusted && !self.is_in_long_run()
    }

    fn protect_from(&mut self, operands: &[Operand<B>]) -> Done<(), B> {
        let mut again = true;
        while std::mem::take(&mut again) {
            for operand in operands.iter().filter(|operand| operand.access != Access::Read) {
                let Some(&id) = self.links.get(&operand.key) else { continue };
                if self.entries[id].blank && operand.access != Access::Overwrite {
                    self.pin(id);
                }
                if self.is_root(id) {
                    again |= self.protect(id)?;
                }
            }
        }
        Ok(())
    }

    fn prepare(
        &mut self,
        pending: &mut Pending,
        operands: &[Operand<B>],
        estimate: impl FnOnce(&mut B) -> Result<u64, B::Error>,
    ) -> Done<(), B> {
        let intent = pending.intent;
        let mut structure = digest((intent.mark.structure, pending.wants_call()));
        if let Some(inputs) = pending.inputs.as_mut().filter(|_| !intent.blank) {
            for operand in operands {
                let value = self.admit(operand, intent.site)?;
                self.graph.lock(value);
                inputs.push(Input { value, overwritten: operand.access != Access::Read });
                self.claim(value, true);
                structure = digest((structure, self.traced(value)));
            }
        }
        if let Some(episode) = self.episode_mut() {
            episode.trace.opening.get_or_insert(intent.mark);
        }
        self.open_step(Some(Mark { structure, ..intent.mark }), false)?;
        let known = self.known_growth(intent.signature).filter(|_| !intent.data_dependent);
        let meets =
            |block: &mut Block<B>| block.budget.tuning.meets(intent.signature, intent.search);
        let is_trial = self.block.as_mut().is_some_and(meets);
        pending.growth = match known {
            Some(growth) => growth,
            None if is_trial || self.needs_estimate() => estimate(&mut self.backend)?,
            None => 0,
        };
        self.reserve(intent.signature, pending.growth, is_trial)
    }

    /// The value that an op finds in `operand`.
    fn admit(&mut self, operand: &Operand<B>, site: Site) -> Done<ValueId, B> {
        let written = operand.access != Access::Read;
        if let Some(&id) = self.links.get(&operand.key) {
            if self.entries[id].blank && !written {
                // Whatever filled it went around the dispatcher.
                self.pin(id);
            }
            if !(written && self.is_root(id)) && self.is_current(id)? {
                return Ok(id);
            }
        }
        let borrowed = self.backend.borrow(&operand.tensor)?;
        let bytes = self.charge(operand.bytes, operand.device);
        let mut entry = Entry { module: site.module, key: Some(operand.key), ..Entry::default() };
        entry.is_trained = borrowed.needs_grad;
        entry.trail = if borrowed.is_weight || borrowed.needs_grad { 0 } else { operand.bytes };
        let small = if borrowed.is_weight { SMALL_WEIGHT } else { SMALL_ROOT };
        let is_small = operand.bytes <= small && (!borrowed.needs_grad || operand.bytes == 0);
        if !written && !is_small {
            (entry.origin, entry.buffer) = (Origin::Borrowed, Some(borrowed.buffer));
            return Ok(self.add_value(bytes, Residence::Shared, entry));
        }
        self.make_room(bytes)?;
        (entry.origin, entry.buffer) = (Origin::Copied, Some(self.backend.copy(&borrowed.buffer)?));
        if written || borrowed.volatile {
            return Ok(self.add_value(bytes, Residence::Private, Entry { key: None, ..entry }));
        }
        entry.original = Some(borrowed.buffer);
        let id = self.add_value(bytes, Residence::Private, entry);
        self.snapshots.push(self.reference(id));
        Ok(id)
    }

    /// Unlinks a borrowed value if its storage was written while the tape was not looking.
    fn is_current(&mut self, id: ValueId) -> Done<bool, B> {
        let entry = &mut self.entries[id];
        if let (Origin::Borrowed, Some(buffer)) = (entry.origin, &entry.buffer)
            && std::mem::replace(&mut entry.epoch, self.epoch) != self.epoch
            && self.backend.changed(buffer)?.is_some()
        {
            self.unlink(id);
            return Ok(false);
        }
        Ok(true)
    }

    /// Records what the op did; `None` if it raised, possibly after writing.
    pub fn after_op(&mut self, pending: Pending, ran: Option<Ran<B>>) -> Done<(), B> {
        let mut measured = self.measure_op();
        let ran = ran.unwrap_or(Ran { call: None, fresh: SmallVec::new(), cost: 0 });
        let fresh_bytes: u64 = ran.fresh.iter().map(|f| self.charge(f.bytes, f.device)).sum();
        let growth = measured.as_ref().ok().copied().flatten().unwrap_or(pending.growth);
        let (intent, growth) = (pending.intent, growth.max(fresh_bytes));
        self.note_tolerance(intent);
        if self.block.is_some() && intent.node > 0 {
            let repeated = if intent.hidden { growth } else { growth - fresh_bytes };
            self.saved.hint(intent.node, repeated, intent.hidden);
        }

        if let Some(block) = self.block.as_mut().filter(|_| self.recording) {
            block.budget.largest_result = block.budget.largest_result.max(fresh_bytes);
            block.budget.is_thread_bound |= intent.is_thread_bound && pending.wants_call();
            if intent.compiled {
                block.largest_compiled = block.largest_compiled.max(fresh_bytes);
            }
        }

        let mut op =
            NewOp { growth, cost: self.learn_cost(intent.signature, ran.cost), ..NewOp::default() };
        let mut successors = SmallVec::<[(ValueId, ValueId); 1]>::new();
        for &old in &pending.written {
            let new = self.supersede(old, self.graph[old].bytes());
            self.entries[new].two_valued = match intent.values {
                Values::Two => true,
                Values::Mapped => self.entries[old].two_valued,
                Values::Any => false,
            };
            successors.push((old, new));
        }
        for input in pending.inputs.iter().flatten().filter(|input| input.overwritten) {
            op.outputs
                .push(successors.iter().find(|pair| pair.0 == input.value).map(|pair| pair.1));
        }
        if self.recording {
            for Fresh { buffer, bytes, device, repeatable, is_boolean } in ran.fresh {
                let key = Some(self.backend.key(&buffer));
                if key.is_some_and(|key| self.links.contains_key(&key)) {
                    op.outputs.push(None);
                    continue;
                }
                let module = intent.site.module;
                let entry = Entry {
                    buffer: Some(buffer),
                    key,
                    module,
                    two_valued: is_boolean,
                    is_cast: intent.casts_weight,
                    ..Entry::default()
                };
                let id = self.add_value(self.charge(bytes, device), Residence::Shared, entry);
                op.outputs.push(repeatable.then_some(id));
            }
        }
        if let (Some(call), Some(inputs)) = (ran.call, &pending.inputs) {
            op.inputs = inputs.clone();
            let has_trail = intent.is_no_grad || (intent.is_constant && self.is_between_calls());
            let trail = if has_trail { self.trail_of(&op) } else { 0 };
            // Inside a module, a constant op is a frozen layer's or a mask's, and no loop's.
            let may_end = intent.is_no_grad || intent.site.module == 0;
            if self.is_worth_recording(&op, if may_end { trail } else { 0 }) {
                let results = op.outputs.clone();
                results.iter().flatten().for_each(|&id| self.entries[id].trail = trail);
                let recipe = Recipe { call, site: intent.site, search: intent.search };
                self.record(op, recipe, intent.blank);
                for id in results.into_iter().flatten().filter(|_| intent.watched && !intent.blank)
                {
                    measured = measured.and(self.watch(id).map(|()| None));
                }
            }
        }
        self.unlock_inputs(&pending);
        measured.map(|_| ())
    }

    fn watch(&mut self, id: ValueId) -> Done<(), B> {
        let entry = &mut self.entries[id];
        entry.as_made = entry.buffer.as_ref().map(|it| self.backend.checksum(it)).transpose()?;
        Ok(())
    }

    /// See [`Entry::trail`].
    fn trail_of(&self, op: &NewOp) -> u64 {
        let trails = op.inputs.iter().map(|input| self.entries[input.value].trail);
        trails.fold(RECORD_BYTES, u64::saturating_add)
    }

    /// Recording an op keeps its roots alive. For a large root that nothing else needs, keeping
    /// the op's small result is the better bargain.
    fn is_worth_recording(&self, op: &NewOp, trail: u64) -> bool {
        let burdens = op.inputs.iter().map(|input| input.value).filter(|&id| {
            let entry = &self.entries[id];
            let is_unneeded = !entry.is_saved() && self.graph[id].readers().len() == 0;
            entry.origin == Origin::Made && self.is_root(id) && is_unneeded
        });
        let burden: u64 = burdens.map(|id| self.graph[id].bytes()).sum();
        let results: u64 = op.outputs.iter().flatten().map(|&id| self.graph[id].bytes()).sum();
        let is_cheap = results <= SMALL_ROOT || (self.is_between_calls() && trail / 8 > results);
        let ends_trail = trail > LONGEST_TRAIL && is_cheap;
        op.outputs.iter().any(Option::is_some)
            && burden <= SMALL_ROOT.max(2 * results)
            && !ends_trail
    }

    pub(crate) fn record(&mut self, op: NewOp, recipe: Recipe<B>, blank: bool) {
        let results: SmallVec<[ValueId; 2]> = op.outputs.iter().flatten().copied().collect();
        results.iter().for_each(|&id| self.account(id, -1));
        let id = self.graph.add_op(op);
        self.recipes.insert(id, recipe);
        for value in results {
            self.account(value, 1);
            self.entries[value].blank = blank;
            self.join_region(value);
        }
        self.trace_op(id);
    }

    fn unlock_inputs(&mut self, pending: &Pending) {
        pending.locked().for_each(|id| self.graph.unlock(id));
        pending.locked().for_each(|id| self.reclaim(id));
    }
}
