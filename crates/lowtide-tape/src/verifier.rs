//! Proves that each replay gave the first run's bytes, and says who is at fault if it did not.

use lowtide_plan::{OpId, Residence, ValueId};
use lowtide_text::{ReplayCause, ReplayFailure};
use rustc_hash::FxHashSet;
use slotmap::SecondaryMap;
use smallvec::SmallVec;

use crate::backend::{Backend, Comparison, Done, Site};
use crate::saved::HandleId;
use crate::store::{Origin, Store};

/// The search for suspects stops after this many ops.
const MOST_SUSPECTS: usize = 64;

/// Why a replay cannot be used.
#[derive(Debug)]
pub enum ReplayError<E> {
    /// The backend failed.
    Backend(E),
    /// It gave other bytes, or would. The ops at these sites, in any layer, should not run again.
    Mismatch(Box<ReplayFailure>, Vec<Site>),
}

impl<E> From<E> for ReplayError<E> {
    fn from(error: E) -> Self {
        ReplayError::Backend(error)
    }
}

pub(crate) type Verified<B> = Result<(), ReplayError<<B as Backend>::Error>>;

/// Who may be at fault for a wrong value: its producer first.
#[derive(Default)]
struct Blame {
    suspects: SmallVec<[Site; 4]>,
    /// Other readers of the suspects' inputs. If an input was changed, they are wrong too.
    bystanders: SmallVec<[Site; 4]>,
}

pub(crate) struct Verifier<B: Backend> {
    /// What each value's replays have to match, and whether that holds even if it is not saved.
    expected: SecondaryMap<ValueId, (B::Checksum, bool)>,
    /// A value's checksum when a custom Function made it, while that may still write to it.
    as_made: SecondaryMap<ValueId, B::Checksum>,
    /// Comparisons that an asynchronous device has yet to report. By then the records may be gone.
    pending: Vec<B::Pending>,
    blames: Vec<Blame>,
    /// The first replayed op that read a tensor with a new version number.
    modified: Option<Blame>,
    /// The last mismatch that was found late, and the end of the handles that it may have reached.
    late: Option<(Box<ReplayFailure>, HandleId)>,
}

impl<B: Backend> Verifier<B> {
    pub fn new() -> Self {
        let (expected, as_made, pending, blames) = Default::default();
        Verifier { expected, as_made, pending, blames, modified: None, late: None }
    }

    pub fn has_checksum(&self, id: ValueId) -> bool {
        self.expected.contains_key(id)
    }

    /// `stands_in`: it is a form whose checksum stands for that of a saved value.
    pub fn expect(&mut self, id: ValueId, checksum: B::Checksum, stands_in: bool) {
        self.expected.insert(id, (checksum, stands_in));
    }

    pub fn forget(&mut self, id: ValueId) {
        self.expected.remove(id);
    }

    pub fn watch(&mut self, id: ValueId, checksum: B::Checksum) {
        self.as_made.insert(id, checksum);
    }

    pub fn unwatch(&mut self, id: ValueId) {
        self.as_made.remove(id);
    }

    /// Whether a value that is being watched has been written through a raw pointer.
    pub fn was_written(&self, backend: &mut B, store: &Store<B>, id: ValueId) -> Done<bool, B> {
        match (self.as_made.get(id), store.buffer(id)) {
            (Some(as_made), Some(buffer)) if !store.is_root(id) => {
                Ok(!matches!(backend.verify(buffer, as_made)?, Comparison::Same))
            }
            _ => Ok(false),
        }
    }

    /// A new version number may only mean new metadata, so it is left to the checksum to decide.
    pub fn check_inputs(&mut self, backend: &mut B, store: &Store<B>, op: OpId) -> Verified<B> {
        let graph = store.graph();
        for id in graph[op].operands().filter(|&id| graph[id].residence() == Residence::Shared) {
            let changed = store.buffer(id).map(|buffer| backend.changed(buffer)).transpose()?;
            let Some(cause) = changed.flatten() else { continue };
            let blame = || Blame {
                suspects: SmallVec::from_slice(&[store.recipe(op).site]),
                bystanders: graph[id].readers().map(|op| store.recipe(op).site).collect(),
            };
            if cause == ReplayCause::InputResized {
                return self.fail(backend, cause, blame());
            }
            self.modified.get_or_insert_with(blame);
        }
        Ok(())
    }

    /// Compares what `op` has made again for `id`. `None` means that it made nothing of that size.
    pub fn check_result(
        &mut self,
        backend: &mut B,
        store: &Store<B>,
        (op, id): (OpId, ValueId),
        buffer: Option<&B::Buffer>,
    ) -> Verified<B> {
        let comparison = match (buffer, self.checksum(store, id)) {
            (None, _) => Comparison::Different,
            (Some(buffer), Some(expected)) => backend.verify(buffer, expected)?,
            (Some(_), None) => Comparison::Same,
        };
        match comparison {
            Comparison::Same => Ok(()),
            Comparison::Different => {
                self.fail(backend, ReplayCause::Checksum, self.blame(store, op))
            }
            Comparison::Later(pending) => {
                self.blames.push(self.blame(store, op));
                self.pending.push(pending);
                Ok(())
            }
        }
    }

    pub fn is_settled(&self) -> bool {
        self.pending.is_empty()
    }

    /// Unless it `is_final`, a modified input may yet explain a later mismatch.
    pub fn settle(&mut self, backend: &mut B, is_final: bool, end: HandleId) -> Verified<B> {
        let (pending, mut blames) =
            (std::mem::take(&mut self.pending), std::mem::take(&mut self.blames));
        let mismatch = if pending.is_empty() { None } else { backend.first_mismatch(&pending)? };
        if let Some(index) = mismatch {
            let failed = self.fail(backend, ReplayCause::Checksum, blames.swap_remove(index));
            if let Err(ReplayError::Mismatch(failure, _)) = &failed {
                self.late = Some((failure.clone(), end));
            }
            return failed;
        }
        self.modified.take_if(|_| is_final);
        Ok(())
    }

    pub fn check_handle(&self, id: HandleId) -> Verified<B> {
        match &self.late {
            Some((failure, end)) if id < *end => {
                Err(ReplayError::Mismatch(failure.clone(), Vec::new()))
            }
            _ => Ok(()),
        }
    }

    fn checksum(&self, store: &Store<B>, id: ValueId) -> Option<&B::Checksum> {
        let (checksum, stands_in) = self.expected.get(id)?;
        (*stands_in || store.is_saved(id)).then_some(checksum)
    }

    /// `op` and the replayed ops before it, back to values that a checksum has vouched for.
    fn blame(&self, store: &Store<B>, op: OpId) -> Blame {
        let (graph, mut blame) = (store.graph(), Blame::default());
        let mut ops = SmallVec::<[OpId; 8]>::from_slice(&[op]);
        while let Some(&op) = ops.get(blame.suspects.len()).filter(|_| ops.len() < MOST_SUSPECTS) {
            blame.suspects.push(store.recipe(op).site);
            for id in graph[op].operands() {
                let is_replayed = store.is_replayed(id);
                if is_replayed && self.checksum(store, id).is_some() {
                    continue;
                }
                if store.origin(id) != Origin::Copied {
                    let others = graph[id].readers().filter(|&it| it != op).take(MOST_SUSPECTS);
                    blame.bystanders.extend(others.map(|other| store.recipe(other).site));
                }
                ops.extend(graph[id].producer().filter(|it| is_replayed && !ops.contains(it)));
            }
        }
        blame
    }

    fn fail(&mut self, backend: &B, cause: ReplayCause, blame: Blame) -> Verified<B> {
        let (cause, blame) = match self.modified.take().filter(|_| cause == ReplayCause::Checksum) {
            Some(mut modified) => {
                modified.bystanders.extend(blame.suspects);
                (ReplayCause::InputModified, modified)
            }
            None => (cause, blame),
        };
        let sites = blame.suspects.iter().chain(&blame.bystanders).map(|site| site.in_any_layer());
        let mut seen = FxHashSet::default();
        let distinct = blame.suspects.iter().filter(|site| seen.insert(site.in_any_layer()));
        let mut suspects: Vec<_> = distinct.map(|&site| backend.describe(site)).collect();
        let failure = ReplayFailure { cause, site: suspects.remove(0), suspects };
        Err(ReplayError::Mismatch(Box::new(failure), sites.collect()))
    }
}
