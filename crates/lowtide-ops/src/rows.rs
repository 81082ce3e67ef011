//! Which ops treat each row of a tensor apart from the others, and which keep their bits when they
//! are given only some of the rows. A row is a run along the last dimension.

use crate::class::OpClass;
use crate::rules::Rule;
use crate::tables::OpSet;

/// What an op does with rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowOp {
    /// It returns aliases of its first argument.
    View,
    /// Each element of the result comes from the same element of each argument.
    Pointwise {
        /// An element's bits do not depend on its place. Some CPU kernels have other code for the
        /// last few elements of a run.
        is_exact: bool,
    },
    /// It works along the dimension that the argument with this index names.
    Along(usize, Along),
    /// It reduces all elements, in any order.
    Logical,
    /// `nll_loss_forward`.
    Nll,
    /// `nll_loss_backward`.
    NllBackward,
    /// A matrix product, whose left factor is the argument with this index.
    Product(usize),
    /// It makes a constant, and takes at most a shape and a type from its arguments.
    Constant(Fill),
    /// It copies rows, or pads them with zeros. The argument with this index names the dimension.
    Joins(usize),
    /// The derivative of a slice or a selection: a gradient, the input's sizes, and the dimension.
    Pads,
    /// `index`.
    Index,
    /// `index_put`, which is the derivative of that.
    IndexPut,
    /// `embedding`, whose table has a row for each word.
    Embedding,
}

/// How an op that works along a row rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Along {
    /// It only compares or moves elements.
    Moves,
    /// A softmax or its derivative. It works on a contiguous copy, with one block for each row.
    Softmax,
    /// It sums a contiguous temporary.
    LogSumExp,
    /// It sums its argument where that lies.
    Sum,
    /// The same, and divides.
    Mean,
}

/// Where a constant's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// It is zero, or may be anything.
    Zero,
    /// It is one.
    One,
    /// The argument with this index.
    Given(usize),
}

/// Their vector and scalar code round alike. `tests/test_tiling_ops.py` holds each to that.
const EXACT: OpSet = OpSet(
    "_to_copy clone copy fill zero add sub rsub mul div neg abs sgn sign exp expm1 log log1p tanh \
     tanh_backward sqrt reciprocal pow xlogy where masked_fill clamp clamp_min clamp_max maximum \
     minimum relu threshold_backward nan_to_num eq ne lt le gt ge isnan isinf logical_and \
     logical_or logical_not bitwise_and bitwise_or bitwise_not",
);
/// Pointwise, although not tagged so in every release.
const UNTAGGED: OpSet =
    OpSet("_to_copy copy fill zero masked_fill gelu gelu_backward native_dropout_backward");
/// Derivatives that are made of such ops, and give the same bits for a subclass as for a tensor.
const NODES: OpSet = OpSet(
    "Abs Add Addmm Alias Amax Amin AsStrided Bmm Cat Clamp ClampMax ClampMin Clone Div Exp Expand \
     Expm1 Gather Gelu Index Log Log1P Logaddexp LogSoftmax Logsumexp Max Maximum Mean Min Minimum Mm Mul \
     NanToNum Nansum NativeDropout Neg NllLoss Permute Pow Reciprocal Relu ReshapeAlias Rsub Select Sigmoid Silu Slice \
     Softmax Split SplitWithSizes Sqrt Squeeze Stack Sub Sum T Tanh ToCopy Topk Transpose Unbind \
     UnsafeView Unsqueeze View Where Xlogy",
);

impl RowOp {
    /// `name` is as in `aten.add.Tensor`.
    pub fn of(name: &str, rule: &Rule) -> Option<RowOp> {
        let (packet, overload) = name.strip_prefix("aten.")?.split_once('.')?;
        let functional = packet.strip_suffix('_').unwrap_or(packet);
        let writes_others = rule.writes.iter().skip(1).any(|&it| it);
        if rule.random || writes_others {
            return None;
        }
        Some(match (packet, overload) {
            _ if rule.class == OpClass::View && packet == functional => RowOp::View,
            _ if rule.class == OpClass::Pointwise || UNTAGGED.contains(functional) => {
                let rounds = overload.ends_with("_mode");
                RowOp::Pointwise { is_exact: EXACT.contains(functional) && !rounds }
            }
            ("_softmax" | "_log_softmax", _) => RowOp::Along(1, Along::Softmax),
            ("_softmax_backward_data" | "_log_softmax_backward_data", _) => {
                RowOp::Along(2, Along::Softmax)
            }
            ("logsumexp", _) => RowOp::Along(1, Along::LogSumExp),
            ("sum", "default" | "dim_IntList") | ("nansum", "default") => {
                RowOp::Along(1, Along::Sum)
            }
            ("mean", "default" | "dim") => RowOp::Along(1, Along::Mean),
            ("max" | "min" | "any" | "all", "dim")
            | ("amax" | "amin" | "argmax" | "argmin" | "gather", _)
            | ("scatter" | "scatter_", "src" | "value")
            | ("scatter_add" | "scatter_add_", _) => RowOp::Along(1, Along::Moves),
            ("topk", _) => RowOp::Along(2, Along::Moves),
            ("any" | "all", "default") => RowOp::Logical,
            ("nll_loss_forward", _) => RowOp::Nll,
            ("nll_loss_backward", _) => RowOp::NllBackward,
            ("mm" | "bmm", "default") => RowOp::Product(0),
            ("addmm", "default") => RowOp::Product(1),
            ("zeros" | "zeros_like" | "new_zeros" | "empty_like" | "new_empty", _)
            | ("new_empty_strided", _) => RowOp::Constant(Fill::Zero),
            ("ones_like" | "new_ones", _) => RowOp::Constant(Fill::One),
            ("full_like", _) => RowOp::Constant(Fill::Given(1)),
            ("new_full", _) => RowOp::Constant(Fill::Given(2)),
            ("cat" | "stack" | "index_select", _) => RowOp::Joins(1),
            ("slice_backward" | "select_backward", _) => RowOp::Pads,
            ("index", "Tensor") => RowOp::Index,
            ("index_put" | "_index_put_impl_", "default") => RowOp::IndexPut,
            ("embedding", _) => RowOp::Embedding,
            _ => return None,
        })
    }

    /// Whether a call that cannot be tiled to the same bits may still be tiled to rounding.
    pub fn may_be_inexact(self) -> bool {
        matches!(self, RowOp::Pointwise { .. } | RowOp::Along(_, Along::Sum | Along::Mean))
    }
}

/// Whether a pointwise op with an exact kernel keeps its bits with these scalars. Another factor
/// may or may not be fused into an addition, and another exponent calls a library.
pub fn has_exact_scalars(name: &str, alpha: Option<f64>, second: Option<f64>) -> bool {
    let is_square = name.ends_with("Tensor_Scalar") || name == "aten.pow_.Scalar";
    match name.starts_with("aten.pow") {
        true => is_square && second.is_some_and(|it| it == 1.0 || it == 2.0),
        false => alpha.is_none_or(|it| it.abs() == 1.0),
    }
}

/// Whether the op, as in `aten.is_set_to.default`, looks at a storage beyond its tensor's elements.
pub fn reads_storage(name: &str) -> bool {
    name.contains("as_strided") || name.contains("is_set_to") || name.contains("_reshape_alias")
}

/// Whether an op along a row returns some of its elements, which may then be compared with it.
pub fn returns_elements(name: &str) -> bool {
    name.split('.').nth(1).is_some_and(|it| OpSet("max min amax amin topk gather").contains(it))
}

/// Whether the autograd node with this name, as in `MulBackward0`, may be given deferred tensors.
pub fn may_tile_node(name: &str) -> bool {
    let Some((formula, number)) = name.rsplit_once("Backward") else { return false };
    // For a subclass, the gradient of a tensor that is filled in is summed in another order.
    !number.is_empty() && (NODES.contains(formula) || name == "MaskedFillBackward0")
}

/// Whether it is one of the nodes that stand for a write to a view. They are made after their op.
pub fn rebases_view(name: &str) -> bool {
    matches!(name, "torch::autograd::CopySlices" | "AsStridedBackward0")
}

/// The fewest rows that an NVIDIA GPU with so many `multiprocessors` sums as it would sum more.
///
/// ATen's `setReduceConfig` gives a block 512 threads once there are 16 rows. It splits a row over
/// blocks if each thread would have 256 elements, unless there are more rows than blocks can run.
pub fn least_rows_of_a_sum(width: u64, multiprocessors: u64) -> u64 {
    if width.div_ceil(512) >= 256 { 4 * multiprocessors + 1 } else { 16 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_custom_function_is_not_taken_for_a_formula() {
        assert!(may_tile_node("MulBackward0"));
        assert!(!may_tile_node("MulBackward"));
        assert!(!may_tile_node("MaskedFillBackward1"));
    }

    #[test]
    fn only_very_wide_rows_are_split_over_blocks() {
        assert_eq!(least_rows_of_a_sum(128_256, 132), 16);
        assert_eq!(least_rows_of_a_sum(151_936, 132), 529);
    }
}
