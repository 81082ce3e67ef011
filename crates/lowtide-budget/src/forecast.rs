//! Predicts what backward will allocate between two moments at which lowtide has control.
//!
//! It is not told about backward ops. It has control only when a node unpacks a saved value, so it
//! must then make room for the whole *segment* of nodes up to the next unpack.

use std::collections::BinaryHeap;

use lowtide_ops::{Derivative, Gradient};
use lowtide_tape::NodeSaves;
use lowtide_units::{Bytes, Digest};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Where one of a node's results goes.
#[derive(Clone, Copy, Debug)]
pub struct Edge {
    /// An index into the list of nodes.
    pub node: usize,
    /// An index into that node's gradients.
    pub slot: usize,
}

/// One node of the autograd graph.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// Among ready nodes, the highest runs first.
    pub sequence: u64,
    /// As in `MulBackward0`.
    pub name: String,
    /// What it receives.
    pub gradients: SmallVec<[Gradient; 1]>,
    /// What it sends on.
    pub edges: SmallVec<[Edge; 3]>,
    /// It is a leaf without a gradient so far, so what it receives stays in memory.
    pub keeps_gradient: bool,
    /// Its formula runs on tiles, for which each sweep makes its own room.
    pub is_tiled: bool,
}

/// How a backward was asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Request {
    /// A digest of where it starts and ends, which is the same from step to step.
    pub extent: Digest,
    /// The graph will be used again.
    pub retains_graph: bool,
    /// The backward is itself differentiable, so its temporaries are saved.
    pub creates_graph: bool,
}

/// The nodes from one unpack to the next.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Segment {
    /// Equal for segments that should allocate the same.
    pub work: Digest,
    /// A cautious guess at how far memory rises.
    pub growth: Bytes,
    /// The gradients made before it that are still live.
    pub gradients: Bytes,
    /// Some node may try out kernels.
    pub may_autotune: bool,
}

struct Visit {
    work: Digest,
    unpacks: bool,
    may_autotune: bool,
    live_before: Bytes,
    peak: Bytes,
}

/// The nodes of one backward, in the order in which they will run.
pub(crate) struct Forecast {
    visits: Vec<Visit>,
    by_sequence: FxHashMap<u64, usize>,
    workspace: Bytes,
}

impl Forecast {
    /// `saves` tells what a node will unpack; `workspace` is what the device's matmuls borrow.
    pub fn new(
        nodes: &[Node],
        request: Request,
        saves: impl Fn(u64) -> Option<NodeSaves>,
        workspace: Bytes,
    ) -> Forecast {
        let mut waiting_for = vec![0_usize; nodes.len()];
        nodes.iter().flat_map(|node| &node.edges).for_each(|edge| waiting_for[edge.node] += 1);
        let roots = (0..nodes.len()).filter(|&index| waiting_for[index] == 0);
        let mut ready: BinaryHeap<_> = roots.map(|index| (nodes[index].sequence, index)).collect();
        // For each node: the gradients that have arrived, and a digest of who sent them.
        let mut arrived = vec![(SmallVec::<[usize; 1]>::new(), Digest::default()); nodes.len()];
        let (mut visits, mut by_sequence, mut live) =
            (Vec::new(), FxHashMap::default(), Bytes::ZERO);

        while let Some((sequence, index)) = ready.pop() {
            let (node, saves) = (&nodes[index], saves(sequence));
            let own = (&node.name, &node.gradients, node.keeps_gradient);
            let mut work = Digest::of((own, saves, arrived[index].1, request.creates_graph));
            let (live_before, mut largest_sum) = (live, Bytes::ZERO);
            let mut sent = SmallVec::<[Gradient; 3]>::new();
            for edge in &node.edges {
                let gradient =
                    nodes[edge.node].gradients.get(edge.slot).copied().unwrap_or_default();
                let (slots, senders) = &mut arrived[edge.node];
                let accumulates = slots.contains(&edge.slot);
                if accumulates {
                    largest_sum.raise_to(gradient.bytes);
                } else {
                    slots.push(edge.slot);
                    live += gradient.bytes;
                }
                *senders = Digest::of((*senders, &node.name));
                work = Digest::of((work, gradient, accumulates));
                sent.push(gradient);
                waiting_for[edge.node] -= 1;
                if waiting_for[edge.node] == 0 {
                    ready.push((nodes[edge.node].sequence, edge.node));
                }
            }
            let NodeSaves { largest: saved, hint, .. } = saves.unwrap_or_default();
            let formula =
                Derivative { name: &node.name, received: &node.gradients, sent: &sent, saved };
            let all_sent: Bytes = sent.iter().map(|gradient| gradient.bytes).sum();
            let own = formula.workspace(workspace > Bytes::ZERO) + hint;
            let own = if node.is_tiled { Bytes::ZERO } else { own };
            let own = if request.creates_graph { own * 2 + all_sent } else { own };
            let peak = live_before + all_sent + own.max(largest_sum);
            if !node.keeps_gradient {
                let slots = arrived[index].0.iter().filter_map(|&slot| node.gradients.get(slot));
                live -= slots.map(|gradient| gradient.bytes).sum();
            }
            by_sequence.insert(sequence, visits.len());
            let (unpacks, may_autotune) = (saves.is_some(), formula.may_autotune());
            visits.push(Visit { work, unpacks, may_autotune, live_before, peak });
        }
        Forecast { visits, by_sequence, workspace }
    }

    /// Whether the graph was read.
    pub fn knows_nodes(&self) -> bool {
        !self.visits.is_empty()
    }

    /// The nodes before the first unpack.
    pub fn opening(&self) -> Segment {
        self.segment(0, 0, None)
    }

    /// From the node `running`, which unpacks what the node `saver` saved, up to the next unpack.
    pub fn at_unpack(&self, running: Option<u64>, saver: u64, saves: NodeSaves) -> Segment {
        let running = running.unwrap_or(saver);
        let Some(&first) = self.by_sequence.get(&running) else {
            return self.at_unknown_node(saves);
        };
        // PyTorch's checkpoint unpacks its inputs from a node deep inside it, and runs again. They
        // count as saved by the node before it, whose own unpack then begins no segment.
        let segment = self.segment(first, 1, self.by_sequence.get(&saver).copied());
        let repeated = if running == saver { Bytes::ZERO } else { saves.hint };
        Segment { growth: segment.growth + repeated, ..segment }
    }

    /// From a node that is not in the graph that was read.
    pub fn at_unknown_node(&self, saves: NodeSaves) -> Segment {
        let growth = Derivative::unknown_growth(saves.largest) + saves.hint + self.workspace;
        Segment { work: Digest::of(saves), growth, gradients: Bytes::ZERO, may_autotune: true }
    }

    fn segment(&self, first: usize, at_least: usize, served: Option<usize>) -> Segment {
        let visits = &self.visits[first..];
        let count = at_least + visits[at_least..].iter().take_while(|visit| !visit.unpacks).count();
        let count = count + usize::from(served == Some(first + count));
        let gradients = visits.first().map_or(Bytes::ZERO, |visit| visit.live_before);
        let visits = visits[..count].iter();
        let peak = visits.clone().map(|visit| visit.peak).max().unwrap_or_default();
        Segment {
            work: visits
                .clone()
                .fold(Digest::default(), |all, visit| Digest::of((all, visit.work))),
            growth: peak.above(gradients) + self.workspace,
            gradients,
            may_autotune: visits.clone().any(|visit| visit.may_autotune),
        }
    }
}
