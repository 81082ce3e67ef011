//! Predicts what backward will allocate between two moments at which the tape has control.
//!
//! The tape is not told about backward ops. It has control only when a node unpacks a saved
//! value, so it must then make room for the whole *stretch* of nodes up to the next unpack.

use std::collections::BinaryHeap;
use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHasher};
use smallvec::SmallVec;

/// A gradient that a node receives.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Gradient {
    /// Its size.
    pub bytes: u64,
    /// Its second dimension, if it has three or more, as a convolution's weight does.
    pub channels: Option<u64>,
    /// Its size in float32 with its last two dimensions padded to whole tiles, if it has four.
    pub tiled_bytes: u64,
    /// Its elements take two bytes each.
    pub is_half: bool,
    /// A digest of its shape and type.
    pub shape: u64,
}

impl Gradient {
    /// `shape` is a digest of `sizes` and the type.
    pub fn new(sizes: &[u64], item_bytes: u64, shape: u64) -> Gradient {
        let bytes_of = |sizes: &[u64], each| sizes.iter().copied().fold(each, u64::saturating_mul);
        let tiled_bytes = match *sizes {
            [batch, heads, length, width] => bytes_of(
                &[batch, heads, length.next_multiple_of(128), width.next_multiple_of(64)],
                4,
            ),
            _ => 0,
        };
        let channels = sizes.get(1).copied().filter(|_| sizes.len() >= 3);
        let (bytes, is_half) = (bytes_of(sizes, item_bytes), item_bytes == 2);
        Gradient { bytes, channels, tiled_bytes, is_half, shape }
    }
}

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
}

/// The autograd graph; empty if it was not read.
#[derive(Clone, Debug, Default)]
pub struct BackwardGraph {
    /// In any order.
    pub nodes: Vec<Node>,
}

/// How a backward was asked for.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Request {
    /// A digest of where it starts and ends, which is the same from step to step.
    pub extent: u64,
    /// The graph will be used again.
    pub retains_graph: bool,
    /// The backward is itself differentiable, so its temporaries are saved.
    pub creates_graph: bool,
}

/// What a node saved in forward.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub(crate) struct Saves {
    /// The largest saved tensor.
    pub largest: u64,
    /// A digest of their shapes.
    pub shapes: u64,
    /// Forward allocations that backward will probably repeat.
    pub hint: u64,
}

/// The nodes from one unpack to the next.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stretch {
    /// Equal for stretches that should allocate the same.
    pub signature: u64,
    /// A cautious guess at how far memory rises.
    pub growth: u64,
    /// The gradients made before it that are still live.
    pub gradients: u64,
    /// Some node may try out kernels. See `tuning.rs`.
    pub may_tune: bool,
}

impl Stretch {
    /// A guess for a node that was not read, from what it saved.
    pub fn around(saves: Saves, workspace: u64) -> Stretch {
        let growth = 2 * TEMPORARIES * saves.largest + saves.hint + workspace;
        Stretch { signature: digest(saves), growth, gradients: 0, may_tune: true }
    }
}

struct Visit {
    signature: u64,
    unpacks: bool,
    may_tune: bool,
    live_before: u64,
    peak: u64,
}

/// Nodes that hand on their gradient, or a view of it.
const FREE: &[&str] = &[
    "AccumulateGrad",
    "AddBackward",
    "AliasBackward",
    "CatBackward",
    "CloneBackward",
    "PermuteBackward",
    "SqueezeBackward",
    "StackBackward",
    "SumBackward",
    "TBackward",
    "TransposeBackward",
    "UnsqueezeBackward",
];
/// Nodes that need at most one temporary, such as a contiguous copy.
const SIMPLE: &[&str] = &[
    "AddmmBackward",
    "BmmBackward",
    "EmbeddingBackward",
    "ExpandBackward",
    "GeluBackward",
    "LogSoftmaxBackward",
    "MeanBackward",
    "MmBackward",
    "MulBackward",
    "NativeDropoutBackward",
    "NllLossBackward",
    "ReluBackward",
    "ReshapeAliasBackward",
    "SelectBackward",
    "SigmoidBackward",
    "SiluBackward",
    "SliceBackward",
    "SoftmaxBackward",
    "SplitBackward",
    "TanhBackward",
    "ToCopyBackward",
    "UnsafeViewBackward",
    "ViewBackward",
];
/// Other formulas are taken to hold this many temporaries the size of their largest tensor.
const TEMPORARIES: u64 = 3;

/// The nodes of one backward, in the order in which they will run.
pub(crate) struct Forecast {
    visits: Vec<Visit>,
    by_sequence: FxHashMap<u64, usize>,
    workspace: u64,
}

impl Forecast {
    /// `saves` tells what a node will unpack; `workspace` is what the device's matmuls borrow.
    pub fn new(
        graph: &BackwardGraph,
        request: Request,
        saves: impl Fn(u64) -> Option<Saves>,
        workspace: u64,
    ) -> Forecast {
        let nodes = &graph.nodes;
        let mut waiting_for = vec![0_usize; nodes.len()];
        nodes.iter().flat_map(|node| &node.edges).for_each(|edge| waiting_for[edge.node] += 1);
        let roots = (0..nodes.len()).filter(|&index| waiting_for[index] == 0);
        let mut ready: BinaryHeap<_> = roots.map(|index| (nodes[index].sequence, index)).collect();
        // For each node: the gradients that have arrived, and a digest of who sent them.
        let mut arrived = vec![(SmallVec::<[usize; 1]>::new(), 0_u64); nodes.len()];
        let (mut visits, mut by_sequence, mut live) = (Vec::new(), FxHashMap::default(), 0);

        while let Some((sequence, index)) = ready.pop() {
            let (node, saves) = (&nodes[index], saves(sequence));
            let sent = |edge: &Edge| nodes[edge.node].gradients.get(edge.slot).copied();
            let mut signature = FxHasher::default();
            (&node.name, &node.gradients, node.keeps_gradient).hash(&mut signature);
            (saves, arrived[index].1, request.creates_graph).hash(&mut signature);
            let (live_before, mut largest_sent, mut all_sent, mut largest_sum) = (live, 0, 0, 0);
            for edge in &node.edges {
                let gradient = sent(edge).unwrap_or_default();
                let (slots, senders) = &mut arrived[edge.node];
                let accumulates = slots.contains(&edge.slot);
                if accumulates {
                    largest_sum = largest_sum.max(gradient.bytes);
                } else {
                    slots.push(edge.slot);
                    live += gradient.bytes;
                }
                *senders = digest((*senders, &node.name));
                (gradient, accumulates).hash(&mut signature);
                (largest_sent, all_sent) =
                    (largest_sent.max(gradient.bytes), all_sent + gradient.bytes);
                waiting_for[edge.node] -= 1;
                if waiting_for[edge.node] == 0 {
                    ready.push((nodes[edge.node].sequence, edge.node));
                }
            }
            let received = node.gradients.iter().map(|gradient| gradient.bytes).max().unwrap_or(0);
            let scratch = scratch(&node.name, received, largest_sent, saves.unwrap_or_default());
            let filters = node.edges.iter().filter_map(sent).filter(|it| it.channels.is_some());
            let padding = match filters.min_by_key(|gradient| gradient.bytes) {
                Some(weight) if node.name.starts_with("Convolution") => padded_weight(weight),
                // A GPU's fused attention sums the query's gradient in tiles, however short it is.
                _ if node.name.contains("Attention") && !node.name.contains("ForCpu") => {
                    let tiles = node.gradients.first().map_or(0, |it| it.tiled_bytes);
                    tiles.saturating_sub(received)
                }
                // A CPU without half-precision products sums them in float32.
                _ if is_half_product(node) && workspace == 0 => 2 * largest_sent,
                _ => 0,
            };
            let scratch = scratch + padding;
            let scratch = if request.creates_graph { 2 * scratch + all_sent } else { scratch };
            let peak = live_before + all_sent + scratch.max(largest_sum);
            if !node.keeps_gradient {
                let slots = arrived[index].0.iter().filter_map(|&slot| node.gradients.get(slot));
                live -= slots.map(|gradient| gradient.bytes).sum::<u64>();
            }
            by_sequence.insert(sequence, visits.len());
            let (signature, unpacks) = (signature.finish(), saves.is_some());
            let may_tune = may_tune(&node.name);
            visits.push(Visit { signature, unpacks, may_tune, live_before, peak });
        }
        Forecast { visits, by_sequence, workspace }
    }

    /// The nodes before the first unpack.
    pub fn opening(&self) -> Stretch {
        self.stretch(0, 0)
    }

    /// The node with this sequence number, and those after it up to the next unpack.
    pub fn at_node(&self, sequence: u64) -> Option<Stretch> {
        self.by_sequence.get(&sequence).map(|&first| self.stretch(first, 1))
    }

    fn stretch(&self, first: usize, at_least: usize) -> Stretch {
        let visits = &self.visits[first..];
        let count = at_least + visits[at_least..].iter().take_while(|visit| !visit.unpacks).count();
        let gradients = visits.first().map_or(0, |visit| visit.live_before);
        let peak = visits[..count].iter().map(|visit| visit.peak).max().unwrap_or(0);
        Stretch {
            signature: visits[..count].iter().fold(0, |sum, visit| digest((sum, visit.signature))),
            growth: peak.saturating_sub(gradients) + self.workspace,
            gradients,
            may_tune: visits[..count].iter().any(|visit| visit.may_tune),
        }
    }
}

/// The names of PyTorch's own formulas end in a number, and those of custom Functions do not.
fn may_tune(name: &str) -> bool {
    let is_builtin = name.ends_with(char::is_numeric) || name.ends_with("AccumulateGrad");
    !is_builtin || name.starts_with("Convolution")
}

fn is_half_product(node: &Node) -> bool {
    let is_product = ["Mm", "Bmm", "Addmm", "Baddbmm"].iter().any(|it| node.name.starts_with(it));
    is_product && node.gradients.iter().any(|gradient| gradient.is_half)
}

/// CPU kernels may pad each group of a convolution to 16 by 16 channels: 256 times a depthwise weight.
fn padded_weight(weight: Gradient) -> u64 {
    weight.bytes * 256 / weight.channels.unwrap_or(16).clamp(1, 16).pow(2)
}

fn scratch(name: &str, received: u64, sent: u64, saves: Saves) -> u64 {
    let family = name.rsplit("::").next().unwrap_or(name).trim_end_matches(char::is_numeric);
    let own = match family {
        _ if FREE.contains(&family) => 0,
        _ if SIMPLE.contains(&family) => received.max(sent),
        // Input, output gradient and both results may each be copied into another layout.
        "ConvolutionBackward" => 2 * (received + sent + saves.largest),
        // Second derivatives are long formulas made of ordinary ops.
        _ if family.ends_with("BackwardBackward") => {
            6 * TEMPORARIES * received.max(sent).max(saves.largest)
        }
        _ => TEMPORARIES * received.max(sent).max(saves.largest),
    };
    own + saves.hint
}

/// A quick, unkeyed hash, for signatures.
pub(crate) fn digest(value: impl Hash) -> u64 {
    let mut hasher = FxHasher::default();
    value.hash(&mut hasher);
    hasher.finish()
}
