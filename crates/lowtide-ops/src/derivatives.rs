//! What the nodes of a backward allocate, by their names.

use lowtide_units::{Bytes, Digest};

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
/// Nodes whose operands may have been broadcast, so that their gradients are summed.
const BROADCASTING: &[&str] = &[
    "AddBackward",
    "AddmmBackward",
    "DivBackward",
    "ExpandBackward",
    "MulBackward",
    "SubBackward",
];
/// A GPU splits a sum over at least this many rows among blocks, which stage their results.
const STAGED_ROWS: u64 = 1024;
/// That takes up to a mebibyte for each multiprocessor, until the rows run to many more.
const USUAL_STAGING: Bytes = Bytes(160 << 20);

/// A gradient that a node receives.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Gradient {
    /// Its size.
    pub bytes: Bytes,
    /// Its last dimension.
    pub width: u64,
    /// The product of the others.
    pub rows: u64,
    /// Its second dimension, if it has three or more, as a convolution's weight does.
    pub channels: Option<u64>,
    /// Its size in float32 with its last two dimensions padded to whole tiles, if it has four.
    pub tiled_bytes: Bytes,
    /// Its elements take two bytes each.
    pub is_half: bool,
    /// A digest of its shape and type.
    pub shape: Digest,
}

impl Gradient {
    /// `shape` is a digest of `sizes` and the type.
    pub fn new(sizes: &[u64], item_bytes: u64, shape: Digest) -> Gradient {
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
        let (width, tiled_bytes) = (sizes.last().copied().unwrap_or(1), Bytes(tiled_bytes));
        let rows = bytes_of(&sizes[..sizes.len().saturating_sub(1)], 1);
        Gradient { bytes: Bytes(bytes), width, rows, channels, tiled_bytes, is_half, shape }
    }
}

/// One autograd node, as in `MulBackward0`, with the gradients that it receives and sends.
pub struct Derivative<'a> {
    /// Its name.
    pub name: &'a str,
    /// What it receives.
    pub received: &'a [Gradient],
    /// What it sends on.
    pub sent: &'a [Gradient],
    /// The largest tensor that it saved.
    pub saved: Bytes,
}

impl Derivative<'_> {
    /// A cautious guess at all that a node allocates, from nothing but the largest tensor it saved.
    pub fn unknown_growth(saved: Bytes) -> Bytes {
        saved * (2 * TEMPORARIES)
    }

    /// Whether it may try out kernels. The names of PyTorch's own formulas end in a number, and
    /// those of custom Functions do not.
    pub fn may_autotune(&self) -> bool {
        let name = self.name;
        let is_builtin = name.ends_with(char::is_numeric) || name.ends_with("AccumulateGrad");
        !is_builtin || name.starts_with("Convolution")
    }

    /// A cautious guess at its temporaries. `has_blas`: the device's products bring a workspace.
    pub fn workspace(&self, has_blas: bool) -> Bytes {
        let largest = |all: &[Gradient]| all.iter().map(|it| it.bytes).max().unwrap_or_default();
        let (name, received, sent) = (self.name, largest(self.received), largest(self.sent));
        let family = name.rsplit("::").next().unwrap_or(name).trim_end_matches(char::is_numeric);
        let temporaries = match family {
            _ if FREE.contains(&family) => Bytes::ZERO,
            _ if SIMPLE.contains(&family) => received.max(sent),
            // Input, output gradient and both results may each be copied into another layout.
            "ConvolutionBackward" => (received + sent + self.saved) * 2,
            // Second derivatives are long formulas made of ordinary ops.
            _ if family.ends_with("BackwardBackward") => {
                received.max(sent).max(self.saved) * (6 * TEMPORARIES)
            }
            _ => received.max(sent).max(self.saved) * TEMPORARIES,
        };
        let filters = self.sent.iter().filter_map(|it| Some((it.bytes, it.channels?)));
        let is_product = ["Mm", "Bmm", "Addmm", "Baddbmm"].iter().any(|it| name.starts_with(it));
        let padding = match filters.min_by_key(|&(bytes, _)| bytes) {
            // CPU kernels may pad each group to 16 by 16 channels: 256 times a depthwise weight.
            Some((weight, channels)) if name.starts_with("Convolution") => {
                weight * 256 / channels.clamp(1, 16).pow(2)
            }
            // A GPU's fused attention sums the query's gradient in tiles, however short it is.
            _ if name.contains("Attention") && !name.contains("ForCpu") => {
                self.received.first().map_or(Bytes::ZERO, |it| it.tiled_bytes.above(received))
            }
            // A CPU without half-precision products sums them in float32.
            _ if is_product && !has_blas && self.received.iter().any(|it| it.is_half) => sent * 2,
            _ => Bytes::ZERO,
        };
        let is_staged = has_blas && BROADCASTING.contains(&family);
        temporaries + padding + if is_staged { self.staging() } else { Bytes::ZERO }
    }

    /// What a GPU takes to sum a gradient over its rows, as for a bias: up to 8 bytes an element.
    fn staging(&self) -> Bytes {
        let elements = |it: &Gradient| it.bytes.0 / if it.is_half { 2 } else { 4 };
        let received = self.received.first().map_or(0, elements);
        match self.sent.iter().any(|it| (1..=received / STAGED_ROWS).contains(&elements(it))) {
            true => Bytes(received * 8).min(USUAL_STAGING).max(Bytes(received / 2)),
            false => Bytes::ZERO,
        }
    }
}
