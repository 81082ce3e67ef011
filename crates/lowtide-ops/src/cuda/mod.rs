//! What ops do on a CUDA device, for where there is none to ask.

mod allocations;
mod autocast;
mod blas;
mod gpu;

pub use allocations::Allocations;
pub use autocast::Cast;
pub use blas::blas_workspace;
pub use gpu::{Attention, AttentionKernel, Gpu, UnknownGpu};

use crate::tables::{self, OpSet};
use crate::{Rule, TensorShape};

/// Autograd runs these in place on real tensors, but copies under a dispatch mode.
const IN_PLACE_IN_BACKWARD: OpSet = OpSet("add index_add index_put scatter scatter_add");

/// Whether a real backward would have written the result of `name` over its first input.
pub fn is_in_place_in_backward(name: &str) -> bool {
    IN_PLACE_IN_BACKWARD.contains(name)
}

/// Why what an op allocates is not known exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unknown {
    /// cuDNN chooses its workspace by trial.
    ConvolutionWorkspace,
    /// The GPU may run cuDNN's attention, which is not modelled.
    AttentionKernel,
    /// A mask decides the size of its result.
    ResultSize,
}

impl Unknown {
    /// For a call of the op `name`.
    pub fn of(name: &str, rule: &Rule, inputs: &[&TensorShape], gpu: Gpu) -> Option<Unknown> {
        let has_mask = inputs.iter().skip(1).any(|input| input.item_bytes == 1);
        if name.contains("convolution") {
            Some(Unknown::ConvolutionWorkspace)
        } else if tables::is_attention(name) && gpu.capability >= 90 {
            Some(Unknown::AttentionKernel)
        } else {
            (name == "nonzero" || (rule.data_dependent && has_mask)).then_some(Unknown::ResultSize)
        }
    }
}
