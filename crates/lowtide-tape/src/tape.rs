//! The tape's state, and the opening and closing of a recording.

use lowtide_plan::{Graph, OpId, Replayer, ValueId, ValueMap};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::backend::{Backend, Done, Site, StorageKey};
use crate::backward::Backward;
use crate::block::Block;
use crate::holdings::Holdings;
use crate::region::Region;
use crate::replay::Unsettled;
use crate::rounding::Decoded;
use crate::saved::SavedTensors;
use crate::tuning::Search;
use crate::units::Unit;
use crate::values::{Entry, ValueRef};

/// How to run an op again.
pub(crate) struct Recipe<B: Backend> {
    pub call: B::Call,
    pub site: Site,
    pub search: Search,
}

impl<B: Backend> Recipe<B> {
    /// For a call of the tape's own.
    pub fn new(call: B::Call, site: Site) -> Self {
        Recipe { call, site, search: Search::No }
    }
}

/// One thread's record of ops and saved values. Records live only as long as a saved value or a
/// live tensor descends from them.
pub struct Tape<B: Backend> {
    pub(crate) backend: B,
    pub(crate) graph: Graph,
    pub(crate) entries: ValueMap<Entry<B>>,
    pub(crate) recipes: FxHashMap<OpId, Recipe<B>>,
    /// The value that each storage in the tape's hands holds now.
    pub(crate) links: FxHashMap<StorageKey, ValueId>,
    /// Values that the tape made and somebody else still holds, oldest first.
    pub(crate) shared: Vec<ValueRef>,
    pub(crate) polls_since_full: usize,
    /// Copies of outside tensors that are still linked to their originals.
    pub(crate) snapshots: Vec<ValueRef>,
    pub(crate) saved: SavedTensors,
    pub(crate) decoded: Vec<Decoded<B>>,
    pub(crate) holdings: Holdings,
    /// The bytes that a plain step would hold for backward, of those that could be dropped.
    pub(crate) plain_saved_bytes: u64,
    pub(crate) replayer: Replayer,
    pub(crate) unsettled: Unsettled<B>,
    pub(crate) block: Option<Block<B>>,
    pub(crate) backward: Option<Backward>,
    pub(crate) regions: Vec<Region>,
    /// The sharded units that are running, by the caller's keys, outermost first.
    pub(crate) units: Vec<(usize, Unit)>,
    pub(crate) chunk_depth: u32,
    /// Sites that failed to replay outside any budget.
    pub(crate) distrusted: FxHashSet<Site>,
    /// For a backward after its block has ended: the most to keep of what it replays.
    pub(crate) leftover_cap: Option<u64>,
    /// Bytes of roots copied before a write, less bytes pinned instead. See `writes.rs`.
    pub(crate) copy_credit: u64,
    pub(crate) next_serial: u64,
    /// Goes up whenever writes may have happened unseen.
    pub(crate) epoch: u64,
    pub(crate) recording: bool,
    pub(crate) keep_depth: u32,
    pub(crate) force_replay: bool,
}

impl<B: Backend> Tape<B> {
    /// An empty tape.
    pub fn new(backend: B) -> Self {
        Tape {
            backend,
            graph: Graph::default(),
            entries: ValueMap::default(),
            recipes: FxHashMap::default(),
            links: FxHashMap::default(),
            shared: Vec::new(),
            polls_since_full: 0,
            snapshots: Vec::new(),
            saved: SavedTensors::default(),
            decoded: Vec::new(),
            holdings: Holdings::default(),
            plain_saved_bytes: 0,
            replayer: Replayer::default(),
            unsettled: Unsettled::default(),
            block: None,
            backward: None,
            regions: Vec::new(),
            units: Vec::new(),
            chunk_depth: 0,
            distrusted: FxHashSet::default(),
            leftover_cap: None,
            copy_credit: 0,
            next_serial: 0,
            epoch: 0,
            recording: false,
            keep_depth: 0,
            force_replay: false,
        }
    }

    /// The backend.
    pub fn backend(&mut self) -> &mut B {
        &mut self.backend
    }

    /// Whether ops are being recorded. A block starts to record at the first op that needs
    /// gradients and stops after backward, so that data loading and optimizers cost nothing.
    pub fn is_recording(&self) -> bool {
        self.recording
    }

    /// Whether the user has asked for the running code to be recomputed, as a region or a chunk.
    pub fn in_region(&self) -> bool {
        !self.regions.is_empty() || self.in_chunks()
    }

    /// Whether an op that needs no gradients can run without the tape's knowledge.
    pub fn is_idle(&self) -> bool {
        !self.recording && self.graph.is_empty()
    }

    /// Drop everything that can be dropped, however small and however much room there is.
    pub fn set_force_replay(&mut self, force: bool) {
        self.force_replay = force;
    }

    /// From now until a matching [`Tape::end_keep`], results are roots.
    pub fn begin_keep(&mut self) {
        self.keep_depth += 1;
    }

    /// Undoes one [`Tape::begin_keep`].
    pub fn end_keep(&mut self) {
        self.keep_depth = self.keep_depth.saturating_sub(1);
    }

    /// How many values, ops and handles are on record.
    pub fn record_count(&self) -> usize {
        self.graph.values().len() + self.graph.ops().len() + self.saved.len()
    }

    /// Stops recording and lets go of what nothing saved depends on. Otherwise a running total of
    /// losses would keep every batch alive.
    pub(crate) fn stop_recording(&mut self) -> Done<(), B> {
        self.recording = false;
        self.epoch += 1;
        self.copy_credit = 0;
        let polled = self.poll_all();
        self.forget_unsaved();
        polled
    }

    /// Runs `work` with the replayer, which cannot be borrowed from the tape that it drives.
    pub(crate) fn with_replayer<T>(
        &mut self,
        work: impl FnOnce(&mut Replayer, &mut Self) -> T,
    ) -> T {
        let mut replayer = std::mem::take(&mut self.replayer);
        let result = work(&mut replayer, self);
        self.replayer = replayer;
        result
    }
}
