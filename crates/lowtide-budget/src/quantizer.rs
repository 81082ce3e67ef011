//! Says which saved values a lossy budget may store as FP8, and counts those that it has.

use lowtide_plan::{Graph, Residence, ValueId};
use lowtide_tape::{Backend, Site, Tape};
use lowtide_text::Quantized;
use lowtide_units::{Bytes, Nanos};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::host::REPLAY_COST;

/// Smaller values are not worth two calls, and are often statistics that must stay exact.
pub(crate) const SMALLEST_QUANTIZED: Bytes = Bytes(64 << 10);
/// A guess at what recomputing would cost follows at most this many ops.
const LONGEST_WALK: usize = 16;

#[derive(Default)]
pub(crate) struct Quantizer {
    /// The iteration's autograd nodes that can do with quantized values, of those up to the newest.
    tolerant_nodes: FxHashSet<u64>,
    newest_node: Option<u64>,
    /// What the online policy leaves free in forward, once it has lacked the room to quantize.
    room: Bytes,
    /// How many values from each site the step has stored, and their bytes as tensors.
    counts: FxHashMap<Site, (u64, Bytes)>,
}

impl Quantizer {
    pub fn begin_iteration(&mut self) {
        *self = Quantizer { counts: std::mem::take(&mut self.counts), ..Quantizer::default() };
    }

    /// The first op to run under a new autograd node is the one whose derivative that node holds.
    pub fn note_op(&mut self, node: u64, is_tolerant: bool) {
        if self.newest_node.replace(node) != Some(node) && is_tolerant {
            self.tolerant_nodes.insert(node);
        }
    }

    /// Whether all who saved `id`, a private value in forward, can do with a quantized one.
    pub fn allows<B: Backend>(&self, tape: &Tape<B>, id: ValueId) -> bool {
        let (graph, saved) = (tape.graph(), tape.saved());
        let is_tolerant = |&(handle, _): &_| {
            saved.get(handle).is_some_and(|it| self.tolerant_nodes.contains(&it.node))
        };
        // An op's later results are statistics, such as a norm's.
        graph[id].producer().is_some_and(|op| graph[op].outputs[0] == Some(id))
            && graph[id].bytes() > Bytes::ZERO
            && !saved.waiting(id).is_empty()
            && saved.waiting(id).iter().all(is_tolerant)
            && !tape.store().is_replayed(id)
            && tape.forms().copy_of(id).is_none()
    }

    pub fn room(&self) -> Bytes {
        self.room
    }

    pub fn lacked_room(&mut self, bytes: Bytes) {
        self.room.raise_to(bytes);
    }

    /// `id` has been stored or, if not `is_stored`, its copy is freed before it was used.
    pub fn count<B: Backend>(&mut self, tape: &Tape<B>, id: ValueId, is_stored: bool) {
        let Some(site) = tape.store().site_of(id) else { return };
        let (count, total) = self.counts.entry(site.in_any_layer()).or_default();
        let bytes = tape.graph()[id].bytes();
        *count = if is_stored { *count + 1 } else { count.saturating_sub(1) };
        *total = if is_stored { *total + bytes } else { total.above(bytes) };
    }

    pub fn summary(&self, backend: &impl Backend) -> Vec<Quantized> {
        let sites = self.counts.iter().filter(|(_, (count, _))| *count > 0);
        let row =
            |(&site, &(count, bytes))| Quantized { site: backend.describe(site), count, bytes };
        sites.map(row).collect()
    }
}

/// Roughly: of the inputs that are resident now, only roots are sure to be so in backward.
pub(crate) fn recompute_cost(graph: &Graph, id: ValueId) -> Nanos {
    let mut ops: Vec<_> = graph[id].producer().into_iter().collect();
    for index in 0..LONGEST_WALK {
        let Some(&op) = ops.get(index) else { break };
        for input in graph[op].operands().filter(|&it| graph[it].residence() != Residence::Private)
        {
            ops.extend(graph[input].producer().filter(|it| !ops.contains(it)));
        }
    }
    ops.into_iter().map(|op| graph[op].cost + REPLAY_COST).sum()
}
