//! What ops do on a CUDA device, for where there is none to ask.

mod allocations;
mod autocast;
mod blas;
mod buffers;
mod gpu;

pub use allocations::Allocations;
pub use autocast::Cast;
pub use blas::blas_workspace;
pub use gpu::{Attention, AttentionKernel, Gpu, UnknownGpu};

use crate::tables::{self, OpSet};
use crate::{OpClass, Rule, TensorShape};

/// Autograd runs these in place on real tensors, but copies under a dispatch mode.
const IN_PLACE_IN_BACKWARD: OpSet = OpSet("add index_add index_put scatter scatter_add");

/// Whether a real backward would have written the result of `name` over its first input.
pub fn is_in_place_in_backward(name: &str) -> bool {
    IN_PLACE_IN_BACKWARD.contains(name)
}

/// One call of an op.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// As in `addmm`, or outside ATen as in `lowtide.fp8_linear`.
    pub name: &'a str,
    /// Its tensor arguments.
    pub inputs: &'a [&'a TensorShape],
    /// Its tensor results.
    pub results: &'a [&'a TensorShape],
    /// Its argument `dim`, if that is given.
    pub dims: &'a [i64],
    /// Its argument `accumulate`.
    pub accumulates: bool,
}

impl Launch<'_> {
    /// Whether it looks as if it had been given a size of 0. Libraries use empty vectors as markers.
    pub fn makes_nothing_of_something(self) -> bool {
        let is_marker = tables::BLANK.contains(self.name) || self.name == "lift_fresh";
        let is_empty =
            |it: &&TensorShape| it.elements() == 0 && !(is_marker && it.sizes.len() == 1);
        self.results.first().is_some_and(is_empty) && self.inputs.iter().all(|it| it.elements() > 0)
    }

    /// The name without the mark of an op that works in place.
    fn functional_name(&self) -> &str {
        self.name.strip_suffix('_').unwrap_or(self.name)
    }
}

/// Why what an op allocates is not known exactly.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unknown {
    /// cuDNN chooses its workspace by trial.
    ConvolutionWorkspace,
    /// The GPU may run cuDNN's attention, which is not modelled.
    AttentionKernel,
    /// A mask decides the size of its result.
    ResultSize,
    /// A size may have come from a value that the code read.
    SizeRead,
    /// Nothing is known of the temporary buffers of the op with this name.
    Buffers(String),
}

impl Unknown {
    /// For `launch`, of an op with this `rule`.
    pub fn of(launch: Launch<'_>, rule: &Rule, gpu: Gpu) -> Option<Unknown> {
        let Launch { name, inputs, .. } = launch;
        let has_mask = inputs.iter().skip(1).any(|input| input.item_bytes == 1);
        let is_simple = matches!(rule.class, OpClass::View | OpClass::Pointwise);
        if matches!(name, "convolution" | "_convolution" | "convolution_backward") {
            Some(Unknown::ConvolutionWorkspace)
        } else if !is_simple && Allocations::known(launch, gpu).is_none() {
            Some(Unknown::Buffers(name.into()))
        } else if tables::is_attention(name) && gpu.capability >= 90 {
            Some(Unknown::AttentionKernel)
        } else {
            (name == "nonzero" || (rule.data_dependent && has_mask)).then_some(Unknown::ResultSize)
        }
    }
}
