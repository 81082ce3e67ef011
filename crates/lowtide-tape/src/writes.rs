//! Keeps history true when a storage is written.
//!
//! An op's input means the value *at that time*. A saved tensor means its storage's *latest*
//! value, as it does in a plain step.

use lowtide_plan::{Residence, ValueId};
use rustc_hash::FxHashSet;

use crate::backend::{Backend, Done, StorageKey, Verdict};
use crate::tape::Tape;
use crate::values::{Entry, Origin};

impl<B: Backend> Tape<B> {
    /// Somebody has taken a raw pointer to this storage and may write through it, so its present
    /// contents can no longer be made again.
    pub fn expose(&mut self, key: StorageKey) {
        if let Some(&id) = self.links.get(&key) {
            self.spoil(id);
        }
    }

    /// Backward is about to add, unseen, to the gradient in this storage.
    pub fn before_accumulation(&mut self, key: StorageKey) -> Done<(), B> {
        self.expose(key);
        let Some(&root) = self.links.get(&key) else { return Ok(()) };
        self.episode_mut().into_iter().for_each(|episode| episode.trace.reads_gradients = true);
        self.protect(root).map(|_| ())
    }

    /// A value made inside a custom Function may since have been written through a raw pointer.
    /// Its checksum tells. Returns the value that its storage holds now.
    pub(crate) fn confirm(&mut self, id: ValueId) -> Done<ValueId, B> {
        let entry = &self.entries[id];
        let (Some(expected), Some(buffer)) = (&entry.as_made, &entry.buffer) else { return Ok(id) };
        if self.is_root(id) || matches!(self.backend.verify(buffer, expected)?, Verdict::Same) {
            return Ok(id);
        }
        let new = self.supersede(id, self.graph[id].bytes());
        self.reclaim(id);
        Ok(new)
    }

    /// The storage of `id` has been, or may be, written by something that cannot be replayed.
    pub(crate) fn spoil(&mut self, id: ValueId) {
        if self.entries[id].origin == Origin::Copied {
            self.unlink(id);
        } else if !self.is_root(id) {
            self.supersede(id, self.graph[id].bytes());
            self.reclaim(id);
        }
    }

    /// Hands the storage and the handles of `old` to a new root, and leaves `old` absent.
    pub(crate) fn supersede(&mut self, old: ValueId, bytes: u64) -> ValueId {
        let (key, module) = (self.entries[old].key, self.entries[old].module);
        let (waiting, served) = self.edit(old, |tape| {
            let entry = &mut tape.entries[old];
            (entry.checksum, entry.blank) = (None, false);
            (std::mem::take(&mut entry.waiting), std::mem::take(&mut entry.served))
        });
        let buffer = self.vacate(old);
        let entry = Entry { buffer, key, module, waiting, served, ..Entry::default() };
        let new = self.add_value(bytes, Residence::Shared, entry);
        let entry = &self.entries[new];
        for handle in entry.waiting.iter().map(|&(handle, _)| handle).chain(entry.served.clone()) {
            self.saved.repoint(handle, new);
        }
        new
    }

    /// Before a visible write to a root: sees to it that no replay will read the new bytes.
    /// Returns whether it pinned other values, which are then roots themselves.
    ///
    /// Either the root is copied, or what was made from it is pinned. An optimizer's step writes
    /// every weight while one unused head is still saved, and there pinning is far cheaper. A
    /// write to a small cache is the opposite. So copies go on until they have cost what pinning
    /// would, which is never worse than twice the better choice.
    pub(crate) fn protect(&mut self, root: ValueId) -> Done<bool, B> {
        if self.entries[root].origin == Origin::Copied {
            self.unlink(root);
            return Ok(false);
        }
        // A captured write happens later, unseen, and is left to the checksums.
        if self.graph[root].readers().len() == 0 || self.is_capturing(root)? {
            return Ok(false);
        }
        self.copy_credit += self.graph[root].bytes();
        let Some((frontier, cost)) = self.frontier(root) else {
            return self.copy_aside(root).map(|()| false);
        };
        self.copy_credit -= cost;
        self.restore_and_pin(&frontier).map(|()| true)
    }

    /// Makes roots of `values`, which may be absent.
    pub(crate) fn restore_and_pin(&mut self, values: &[ValueId]) -> Done<(), B> {
        self.with_replayer(|replayer, tape| replayer.restore(tape, values))?;
        values.iter().for_each(|&id| self.graph.lock(id));
        values.iter().for_each(|&id| self.pin(id));
        for &id in values {
            self.graph.unlock(id);
            self.reclaim(id);
        }
        Ok(())
    }

    /// The nearest resident or saved values made from `root`, and the bytes that pinning them
    /// would cost; `None` if that is more than the credit, or needs weights that are sharded now.
    fn frontier(&self, root: ValueId) -> Option<(Vec<ValueId>, u64)> {
        let (mut frontier, mut cost) = (Vec::new(), 0);
        let (mut stack, mut seen) = (vec![root], FxHashSet::default());
        while let Some(id) = stack.pop() {
            let made = self.graph[id].readers().flat_map(|op| self.graph[op].results());
            for next in made.filter(|&next| seen.insert(next)) {
                let value = &self.graph[next];
                if !value.is_resident() && !self.entries[next].is_saved() {
                    stack.push(next);
                    continue;
                }
                if !value.is_resident() && !self.entries[next].unit.is_open_to(self.unit()) {
                    return None;
                }
                // After backward, nothing would drop a resident value anyway.
                cost += if value.is_resident() && !self.recording { 0 } else { value.bytes() };
                if cost > self.copy_credit {
                    return None;
                }
                frontier.push(next);
            }
        }
        Some((frontier, cost))
    }

    fn copy_aside(&mut self, root: ValueId) -> Done<(), B> {
        let bytes = self.graph[root].bytes();
        self.make_room(bytes)?;
        let Some(buffer) = &self.entries[root].buffer else { return Ok(()) };
        let copy = self.backend.copy(buffer)?;
        if self.entries[root].origin == Origin::Made {
            self.supersede(root, bytes);
        }
        self.unlink(root);
        self.edit(root, |tape| {
            (tape.entries[root].buffer, tape.entries[root].origin) = (Some(copy), Origin::Copied);
            tape.graph.set_residence(root, Residence::Private);
        });
        Ok(())
    }
}
