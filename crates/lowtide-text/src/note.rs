//! Remarks on what a step could not save, and what to do about it.

use std::fmt;

use crate::hazard::Hazard;
use crate::offloaded::Obstacle;
use crate::size::Bytes;

/// One remark.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    /// A compiled region ran as a CUDA graph.
    CudaGraph,
    /// The limit was passed by work that may have been trying out kernels.
    Autotuning,
    /// Ops were captured into a CUDA graph.
    Captured,
    /// Results were kept that deterministic algorithms would let it recompute.
    AtomicKernels,
    /// A compiled region contains this, which cannot be replayed.
    CompiledKept(String),
    /// One compiled region returned these bytes, most of the step's memory.
    CompiledWhole(Bytes),
    /// This custom op, or the forward of this custom Function, is not run again.
    CustomKept(String, Hazard),
    /// This op or call has read a tensor of these bytes that was to be made only by tiles.
    MadeWhole(String, Bytes),
    /// Tensors had to stay on the device.
    NotOffloaded(Obstacle),
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Note::NotOffloaded(obstacle) => obstacle.fmt(f),
            Note::CudaGraph => f.write_str(
                "a compiled region runs as a CUDA graph, which owns its memory, so its results are \
                 kept; to have them recomputed, use mode=\"max-autotune-no-cudagraphs\" or the \
                 default mode",
            ),
            Note::Autotuning => f.write_str(
                "the limit was passed at new shapes, where cuDNN, Triton or Inductor may have been \
                 trying out kernels; that memory counts if a later step takes it again",
            ),
            Note::Captured => f.write_str(
                "ops were captured into a CUDA graph, which cannot be checked, so their results \
                 are kept",
            ),
            Note::AtomicKernels => f.write_str(
                "transposed convolutions, cuDNN's RNNs, and on ROCm all convolutions and matrix \
                 products, may give other bits each time, so their results are kept; to have them \
                 recomputed, call torch.use_deterministic_algorithms(True)",
            ),
            Note::CompiledKept(cause) => write!(
                f,
                "a compiled region cannot be run again because it contains {cause}, so its results \
                 are kept"
            ),
            Note::CustomKept(name, hazard) => write!(
                f,
                "{name} is not run again because it {hazard}, so its results are kept; where running \
                 it twice is harmless, put torch.utils.checkpoint around its layer"
            ),
            Note::MadeWhole(reader, bytes) => write!(
                f,
                "{reader} needs all of a tensor of {bytes} at once, which lowtide would otherwise \
                 have made a few rows at a time"
            ),
            Note::CompiledWhole(bytes) => write!(
                f,
                "one compiled region saves {} at once. lowtide drops whole regions and what lies \
                 between them, never a part of one: compile each block instead of the model, or \
                 call lowtide.checkpoint inside the compiled code",
                bytes
            ),
        }
    }
}

/// Shows each note on a line that it begins itself.
pub(crate) struct Notes<'a>(pub &'a [Note]);

impl fmt::Display for Notes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|note| write!(f, "\nnote: {note}"))
    }
}
