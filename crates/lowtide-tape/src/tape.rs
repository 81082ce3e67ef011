//! The actions on a tape, each of which keeps its parts in step.

use lowtide_plan::{Form, Graph, Locks, NewOp, OpId, Position, Residence, ValueId};
use lowtide_units::{Bytes, Digest};
use smallvec::SmallVec;

use crate::backend::{Backend, Codec, Done, StorageKey};
use crate::forms::Forms;
use crate::makers::Makers;
use crate::mover::Mover;
use crate::rehearsal::{self, Rehearsal};
use crate::saved::{Handle, HandleId, Saved};
use crate::store::{Change, Origin, Recipe, Store, ValueIds};
use crate::verifier::{Verified, Verifier};

/// One thread's record of ops and saved values. Records live only as long as a saved value or a
/// live tensor descends from them.
pub struct Tape<B: Backend> {
    backend: B,
    store: Store<B>,
    saved: Saved,
    forms: Forms<B>,
    verifier: Verifier<B>,
    makers: Makers,
    expects_ops: bool,
}

impl<B: Backend> Tape<B> {
    /// An empty tape.
    pub fn new(backend: B) -> Self {
        let (store, forms, verifier) = (Store::new(), Forms::new(), Verifier::new());
        let (saved, makers) = Default::default();
        Tape { backend, store, saved, forms, verifier, makers, expects_ops: true }
    }

    /// The backend.
    pub fn backend(&mut self) -> &mut B {
        &mut self.backend
    }

    /// The backend, for putting sites into words.
    pub fn describer(&self) -> &B {
        &self.backend
    }

    /// Does `work` on the buffer of `id`, if it is resident and the backend may offload.
    pub fn with_mover<T>(
        &mut self,
        id: ValueId,
        work: impl FnOnce(&mut dyn Mover<B>, &B::Buffer) -> Done<T, B>,
    ) -> Done<Option<T>, B> {
        self.backend.mover().zip(self.store.buffer(id)).map(|it| work(it.0, it.1)).transpose()
    }

    /// The root `id` has left the device, or has come back.
    pub fn set_offloaded(&mut self, id: ValueId, is_offloaded: bool) {
        self.store.set_offloaded(id, is_offloaded);
    }

    /// The sites that make values.
    pub fn makers(&self) -> &Makers {
        &self.makers
    }

    /// The same, for noting what runs.
    pub fn makers_mut(&mut self) -> &mut Makers {
        &mut self.makers
    }

    /// The values.
    pub fn store(&self) -> &Store<B> {
        &self.store
    }

    /// The values' graph.
    pub fn graph(&self) -> &Graph {
        self.store.graph()
    }

    /// For shielding values from eviction.
    pub fn locks(&mut self) -> Locks<'_> {
        self.store.locks()
    }

    /// Autograd's handles.
    pub fn saved(&self) -> &Saved {
        &self.saved
    }

    /// The same handles, for following a backward.
    pub fn saved_mut(&mut self) -> &mut Saved {
        &mut self.saved
    }

    /// The copies in other forms.
    pub fn forms(&self) -> &Forms<B> {
        &self.forms
    }

    /// How many values, ops and handles are on record.
    pub fn record_count(&self) -> usize {
        self.graph().values().len() + self.graph().ops().len() + self.saved.count()
    }

    /// What has happened since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(self.store.changes())
    }

    /// Remembers who holds what now.
    pub fn mark_peak(&mut self) {
        self.store.mark_peak();
    }

    /// Adds a storage that an op has made, as a root. `None` if it is known already.
    pub fn add_result(&mut self, buffer: B::Buffer, bytes: Bytes, maker: u32) -> Option<ValueId> {
        let key = self.backend.key(&buffer);
        let is_new = self.store.value_at(key).is_none();
        is_new.then(|| self.store.add(bytes, maker, Origin::Made, Some(buffer), Some(key)))
    }

    /// Like [`Tape::add_result`], for a call whose own ops may have added the storage as a root.
    pub fn adopt_result(&mut self, buffer: B::Buffer, bytes: Bytes, maker: u32) -> Option<ValueId> {
        let Some(id) = self.store.value_at(self.backend.key(&buffer)) else {
            return self.add_result(buffer, bytes, maker);
        };
        let is_loose = self.store.origin(id) == Origin::Made
            && self.store.is_root(id)
            && !(self.store.is_read(id) || self.store.is_saved(id));
        let new = is_loose.then(|| self.new_version(id))?;
        self.reclaim(id);
        Some(new)
    }

    /// Adds an outside storage, by reference.
    pub fn add_borrowed(&mut self, buffer: B::Buffer, bytes: Bytes, maker: u32) -> ValueId {
        let key = self.backend.key(&buffer);
        self.store.add(bytes, maker, Origin::Borrowed, Some(buffer), Some(key))
    }

    /// Adds a copy of an outside storage. If it `is_linked`, it serves later ops too.
    pub fn add_copy(
        &mut self,
        original: B::Buffer,
        bytes: Bytes,
        maker: u32,
        is_linked: bool,
    ) -> Done<ValueId, B> {
        let key = is_linked.then(|| self.backend.key(&original));
        let copy = self.backend.copy(&original)?;
        let id = self.store.add(bytes, maker, Origin::Copied, Some(copy), key);
        if is_linked {
            self.store.link_copy(id, original);
        }
        Ok(id)
    }

    /// Records an op whose results are roots so far. It may leave them uninitialized.
    pub fn add_op(&mut self, op: NewOp, recipe: Recipe<B>, is_uninitialized: bool) -> OpId {
        let id = self.store.add_op(op, recipe, is_uninitialized);
        self.backend.note_recorded((id, self.store.graph()[id].position));
        id
    }

    /// The op that has made the root `id` could have been recorded, but no plan will run it again.
    pub fn leave_unrecorded(&mut self, id: ValueId) {
        self.store.set_unrecorded(id, true);
    }

    /// A custom Function has made `id`, and may yet write to it through a raw pointer.
    pub fn watch(&mut self, id: ValueId) -> Done<(), B> {
        if let Some(buffer) = self.store.buffer(id) {
            self.verifier.watch(id, self.backend.checksum(buffer)?);
        }
        Ok(())
    }

    /// An op is about to read or write a storage. Returns the value that it holds, if one is known.
    /// Outside a custom Function, the value need not be [watched](Tape::watch) any longer.
    pub fn touch(
        &mut self,
        key: StorageKey,
        writes: bool,
        is_watched: bool,
    ) -> Done<Option<ValueId>, B> {
        let Some(id) = self.store.value_at(key) else { return Ok(None) };
        let id = self.confirm(id)?;
        if !is_watched {
            self.verifier.unwatch(id);
        }
        if let (Origin::Made, Some(buffer)) = (self.store.origin(id), self.store.buffer(id)) {
            self.backend.note_use(buffer, writes)?;
        }
        Ok(Some(id))
    }

    /// The value that the storage of `id` holds now, as far as a watch can tell.
    fn confirm(&mut self, id: ValueId) -> Done<ValueId, B> {
        if !self.verifier.was_written(&mut self.backend, &self.store, id)? {
            return Ok(id);
        }
        let new = self.new_version(id);
        self.reclaim(id);
        Ok(new)
    }

    /// False, from now on, if `id` is borrowed and was written while the tape was not looking.
    pub fn is_current(&mut self, id: ValueId) -> Done<bool, B> {
        self.store.is_current(&mut self.backend, id)
    }

    /// Whether a checksum or a copy of `id` would become part of the user's graph.
    pub fn is_capturing(&mut self, id: ValueId) -> Done<bool, B> {
        self.store.buffer(id).map_or(Ok(false), |buffer| self.backend.is_capturing(buffer))
    }

    /// The storage of `old` is being written. It and the handles go to a new root, and recorded ops
    /// go on meaning `old`, which is absent.
    pub fn new_version(&mut self, old: ValueId) -> ValueId {
        self.verifier.forget(old);
        self.verifier.unwatch(old);
        let new = self.store.new_version(old);
        self.saved.repoint(old, new);
        new
    }

    /// The storage of `id` has been, or may be, written by something that cannot be replayed.
    pub fn invalidate(&mut self, id: ValueId) {
        if self.store.origin(id) == Origin::Copied {
            self.store.unlink(id);
        } else if !self.store.is_root(id) {
            self.new_version(id);
            self.reclaim(id);
        }
    }

    /// Invalidates the live values that were made at `start` or later.
    pub fn invalidate_since(&mut self, start: Position) {
        for id in self.store.shared().to_vec() {
            let graph = self.graph();
            let is_live = graph.contains(id) && graph[id].residence() == Residence::Shared;
            if is_live && graph.position_of(id) >= Some(start) {
                self.invalidate(id);
            }
        }
    }

    /// A root is about to be written. Replays will read a copy of it.
    pub fn copy_root(&mut self, root: ValueId) -> Done<(), B> {
        let Some(buffer) = self.store.buffer(root) else { return Ok(()) };
        let copy = self.backend.copy(buffer)?;
        if self.store.origin(root) == Origin::Made {
            self.new_version(root);
        }
        self.store.replace_with_copy(root, copy);
        Ok(())
    }

    /// Makes a resident value a root, and forgets the history that only it needed.
    pub fn make_root(&mut self, id: ValueId) {
        for input in self.store.make_root(id) {
            self.reclaim(input);
        }
    }

    /// Autograd saves a tensor of this size and shape.
    pub fn pack(&mut self, handle: Handle, bytes: Bytes, shape: Digest) -> HandleId {
        handle.value.into_iter().for_each(|id| self.store.set_saved(id, true));
        self.saved.insert(handle, bytes, shape)
    }

    /// Autograd has let go of a handle. `was_written`: backward wrote into the tensor that it got.
    pub fn release_handle(&mut self, id: HandleId, was_written: bool) {
        let Some((value, is_saved)) = self.saved.remove(id) else { return };
        self.store.set_saved(value, is_saved);
        if was_written && self.graph()[value].is_resident() {
            self.invalidate(value);
        }
    }

    /// Backward is about to hold a resident value. If a later one `may_follow`, it has to notice
    /// what this one writes unseen.
    pub fn lend(&mut self, id: ValueId, may_follow: bool) {
        self.store.lend(id);
        if may_follow {
            self.verifier.forget(id);
        }
    }

    /// Leaves a value that has been lent to those who hold it, if another replay could be checked.
    pub fn give_away(&mut self, id: ValueId) {
        if self.has_checksum(id) {
            self.store.take_buffer(id);
        }
    }

    /// Takes over the values that their users have let go, and returns them.
    pub fn poll(&mut self, is_full: bool) -> Done<ValueIds, B> {
        self.forms.poll(&mut self.backend, &mut self.store);
        let mut released = self.store.poll(&mut self.backend, is_full);
        for id in &mut released {
            if !self.graph().contains(*id) {
                continue;
            }
            if self.store.is_saved(*id) || self.store.is_read(*id) {
                *id = self.confirm(*id)?;
                self.verifier.unwatch(*id);
            }
            if self.store.is_uninitialized(*id) {
                self.make_root(*id);
            }
            self.store.changes().push(Change::Released(*id));
            self.store.set_residence(*id, Residence::Private);
        }
        Ok(released)
    }

    /// Frees a value that [may be](Store::may_free), with a checksum if backward may ask for it.
    pub fn free(&mut self, id: ValueId) -> Done<(), B> {
        if self.forms.tensor_of(id).is_some_and(|(_, form)| !form.is_exact()) {
            self.forms.forget(id);
            self.reclaim(id);
        } else if self.store.is_saved(id) && self.is_capturing(id)? {
            self.make_root(id);
        } else {
            self.take_buffer(id)?;
        }
        Ok(())
    }

    fn take_buffer(&mut self, id: ValueId) -> Done<Option<B::Buffer>, B> {
        if let Some(buffer) = self.store.buffer(id)
            && self.store.is_saved(id)
            && !self.has_checksum(id)
        {
            self.verifier.expect(id, self.backend.checksum(buffer)?, false);
        }
        self.verifier.unwatch(id);
        Ok(self.store.take_buffer(id))
    }

    fn has_checksum(&self, id: ValueId) -> bool {
        let mut witnesses = [id].into_iter().chain(self.forms.proven_copy_of(id));
        witnesses.any(|id| self.verifier.has_checksum(id))
    }

    /// How to store a resident value in `form`, if that can be done.
    pub fn codec(&mut self, id: ValueId, form: Form) -> Option<Codec<B::Call>> {
        self.backend.codec(self.store.buffer(id)?, form)
    }

    /// Gives a value that is about to be saved an exact form, which [`Tape::store_exact`] makes.
    /// Returns the value now in its place.
    pub fn add_exact_form(&mut self, id: ValueId, form: Form, codec: Codec<B::Call>) -> ValueId {
        let tensor = self.new_version(id);
        self.store.move_readers(id, tensor);
        self.forms.add(&mut self.store, (id, tensor), (form, codec), None);
        tensor
    }

    /// Makes the exact form of `id` from its first buffer. If that holds what the form cannot, it
    /// becomes a root instead.
    pub fn store_exact(&mut self, id: ValueId) -> Done<(), B> {
        let is_first =
            self.store.is_saved(id) && !self.store.is_replayed(id) && !self.has_checksum(id);
        let Some((copy, _)) = self.forms.copy_of(id).filter(|_| is_first) else { return Ok(()) };
        let op = self.graph()[copy].producer().filter(|_| !self.graph()[copy].is_resident());
        let (Some(op), Some(buffer)) = (op, self.store.buffer(id)) else { return Ok(()) };
        let Some(stored) = self.backend.run(&self.store.recipe(op).call, &[buffer])?.pop() else {
            self.make_root(id);
            return Ok(());
        };
        if self.forms.proven_copy_of(id).is_some() {
            self.verifier.expect(copy, self.backend.checksum(&stored)?, true);
        }
        self.store.put_buffer(copy, stored, None);
        Ok(())
    }

    /// Makes a copy of a resident value from which backward will be served. Returns whether it did.
    pub fn store_lossy(&mut self, id: ValueId, form: Form, codec: Codec<B::Call>) -> Done<bool, B> {
        let Some(buffer) = self.store.buffer(id) else { return Ok(false) };
        let Some(stored) = self.backend.run(&codec.store, &[buffer])?.pop() else {
            return Ok(false);
        };
        self.forms.add(&mut self.store, (id, id), (form, codec), Some(stored));
        Ok(true)
    }

    /// Makes the [approximation](Forms::approximation) of `id`.
    pub fn load_lossy(&mut self, id: ValueId) -> Done<(), B> {
        self.forms.approximate(&mut self.backend, &mut self.store, id)
    }

    /// Runs `op` again, on resident inputs, and makes its absent results private. The `consumed`
    /// inputs are overwritten where they lie.
    pub fn replay(&mut self, op: OpId, consumed: &[ValueId]) -> Verified<B> {
        fn resident<B: Backend>(store: &Store<B>, id: ValueId) -> &B::Buffer {
            store.buffer(id).expect("the replayer makes inputs resident first")
        }
        self.verifier.check_inputs(&mut self.backend, &self.store, op)?;
        let graph = self.store.graph();
        let source = |&op: &OpId| graph[graph[op].operands().next()?].producer();
        let lineage = std::iter::successors(Some(op), source).take(3);
        let _watch = self.backend.watch_replay(lineage.map(|op| (op, graph[op].position)));
        let inputs = self.graph()[op].inputs.clone();
        let mut writable = SmallVec::<[B::Buffer; 1]>::new();
        for input in inputs.iter().filter(|input| input.overwritten) {
            if consumed.contains(&input.value) {
                writable.extend(self.take_buffer(input.value)?);
            } else {
                writable.push(self.backend.copy(resident(&self.store, input.value))?);
            }
        }
        let mut next_writable = writable.iter();
        let buffers = inputs.iter().map(|input| match input.overwritten {
            true => next_writable.next().expect("one for each overwritten input"),
            false => resident(&self.store, input.value),
        });
        let buffers: SmallVec<[&B::Buffer; 4]> = buffers.collect();
        let fresh = self.backend.run(&self.store.recipe(op).call, &buffers)?;
        drop(buffers);

        let mut made = writable.into_iter().chain(fresh);
        for output in self.graph()[op].outputs.clone() {
            let buffer = made.next();
            let Some(id) = output.filter(|&id| !self.graph()[id].is_resident()) else { continue };
            self.verifier.check_result(
                &mut self.backend,
                &self.store,
                (op, id),
                buffer.as_ref(),
            )?;
            if let Some(buffer) = buffer {
                let key = self.backend.key(&buffer);
                self.store.put_buffer(id, buffer, Some(key));
            }
        }
        Ok(())
    }

    /// The buffers that a rehearsal will overwrite.
    pub fn prepare_rehearsal(&mut self, rehearsal: &Rehearsal<B>) -> Done<Vec<B::Buffer>, B> {
        rehearsal.writable(&mut self.backend, &mut self.store)
    }

    /// Runs a call a second time, on those buffers, and returns what it made of its outputs.
    pub fn rehearse(
        &mut self,
        rehearsal: &Rehearsal<B>,
        writable: Vec<B::Buffer>,
    ) -> Done<Vec<B::Buffer>, B> {
        rehearsal.run(&mut self.backend, &self.store, writable)
    }

    /// For each of `outputs`, whether a rehearsal's result has the same bytes.
    pub fn compare(
        &mut self,
        outputs: &[Option<ValueId>],
        results: Vec<B::Buffer>,
    ) -> Done<SmallVec<[bool; 8]>, B> {
        rehearsal::compare(&mut self.backend, &self.store, outputs, results)
    }

    /// Whether every replay so far has been compared.
    pub fn is_settled(&self) -> bool {
        self.verifier.is_settled()
    }

    /// Waits for the device's comparisons. It `is_final` unless more of one backward will follow.
    pub fn settle(&mut self, is_final: bool) -> Verified<B> {
        self.verifier.settle(&mut self.backend, is_final, self.saved.next_id())
    }

    /// Raises if what a handle stands for may come from a replay that proved wrong after its use.
    pub fn check_handle(&self, id: HandleId) -> Verified<B> {
        let value = self.saved.get(id).and_then(|handle| handle.value);
        let is_first_run =
            |id: ValueId| self.graph()[id].is_resident() && !self.store.is_replayed(id);
        if value.is_none_or(is_first_run) { Ok(()) } else { self.verifier.check_handle(id) }
    }

    /// Whether new ops may come, and read live tensors. If not, those need no history.
    pub fn set_expects_ops(&mut self, expects_ops: bool) {
        self.expects_ops = expects_ops;
    }

    /// Forgets the live values that nothing can ask for.
    pub fn reclaim_live(&mut self) {
        for id in self.store.shared().to_vec() {
            self.reclaim(id);
        }
    }

    /// Forgets `id` if nothing can ask for it, and so on up its history.
    pub fn reclaim(&mut self, id: ValueId) {
        let mut stack = ValueIds::from_slice(&[id]);
        while let Some(id) = stack.pop() {
            if !self.graph().contains(id) || self.store.is_saved(id) {
                continue;
            }
            if let Some(copy) = self.forms.lossy_copy_of(id) {
                self.forms.forget(id);
                stack.extend([id, copy]);
                continue;
            }
            let value = &self.graph()[id];
            let is_live =
                value.residence() == Residence::Shared && self.store.origin(id) == Origin::Made;
            if (is_live && self.expects_ops) || value.is_locked() || self.store.is_read(id) {
                continue;
            }
            self.forms.forget(id);
            self.verifier.forget(id);
            self.verifier.unwatch(id);
            stack.extend(self.store.remove(id));
        }
    }

    /// Stops polling the live tensors that autograd has not saved, so later ops will see them as
    /// roots. One that a recorded op reads stays if it is a root or `must_stay`.
    pub fn forget_unsaved(&mut self, must_stay: impl Fn(ValueId) -> bool) {
        let mut staying = Vec::new();
        // Newest first, so that each value has lost its readers before its own turn.
        for id in self.store.stop_polling().into_iter().rev() {
            if !self.graph().contains(id) || self.graph()[id].residence() != Residence::Shared {
                continue;
            }
            let is_needed = (self.store.is_root(id) || must_stay(id)) && self.store.is_read(id);
            if is_needed || self.store.is_saved(id) || self.graph()[id].is_locked() {
                staying.push(id);
            } else {
                self.verifier.unwatch(id);
                self.store.take_buffer(id);
                self.reclaim(id);
            }
        }
        self.store.resume_polling(staying.into_iter().rev());
    }
}
