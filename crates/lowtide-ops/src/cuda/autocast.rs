//! What CUDA's autocast does to each op that it handles.

use crate::tables::{self, OpSet, Product};

/// How an op's floating-point arguments are cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cast {
    /// To autocast's own type.
    Lower,
    /// To float32.
    Float,
    /// Not at all, but the op's `dtype` argument becomes float32 unless it was given.
    FloatResult,
    /// To the widest among them.
    Widest,
}

const LOWER: OpSet = OpSet("addr chain_matmul einsum linalg_multi_dot linalg_vecdot matmul prelu");
const FLOAT_RESULT: OpSet =
    OpSet("cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum");
const WIDEST: OpSet = OpSet(
    "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot",
);

impl Cast {
    /// For an op that has an autocast kernel. Most of those run in float32.
    pub fn of(name: &str) -> Cast {
        let is_heavy = Product::of(name).is_some()
            || tables::is_attention(name)
            || ["conv", "_cell", "_rnn"].iter().any(|it| name.contains(it));
        match () {
            _ if is_heavy || LOWER.contains(name) => Cast::Lower,
            _ if FLOAT_RESULT.contains(name) => Cast::FloatResult,
            _ if WIDEST.contains(name) => Cast::Widest,
            _ => Cast::Float,
        }
    }
}
