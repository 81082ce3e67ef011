//! What an audit knows about each operator: whether it has a reference, and how it rounds.

use crate::class::OpClass;
use crate::rules::Rule;
use crate::tables::{self, OpSet, Product};

/// What an audit does with an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It computes no tensor, so there is nothing to check or count.
    Bookkeeping,
    /// It allocates without writing.
    Blank,
    /// It cannot be run again, or has more than one right answer.
    Opaque,
    /// It is compared with the reference.
    Computes,
}

/// Ops that round alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Moves elements, and at most rounds them to another dtype.
    Copy,
    /// A few correctly rounded operations for each element.
    Arithmetic,
    /// Any other function of single elements.
    Pointwise,
    /// A matrix product, accumulated in at least float32.
    Matmul,
    /// A convolution or its gradient.
    Convolution,
    /// May add its terms one by one, so that the error grows with their number.
    Serial,
    /// Computes coordinates in floating point, so that the error grows with the image.
    Resampling,
    /// Anything else.
    Reduction,
}

/// The inputs for which PyTorch's derivative of an op claims to be the true one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    /// All of them.
    Whole,
    /// Symmetric or Hermitian matrices.
    Symmetric,
    /// Log-probabilities that sum to 1 along their last dimension.
    Normalized,
    /// None: it is an estimator or a convention, or takes one argument for a function of another.
    Empty,
}

/// How an audit treats an operator.
#[derive(Clone, Debug)]
pub struct AuditRule {
    /// As in `aten.add_.Tensor`.
    pub op: String,
    /// The names in its schema.
    pub parameters: Vec<String>,
    /// For each of them, whether the op sets every element without reading any.
    pub overwrites: Vec<bool>,
    /// What is done with it.
    pub role: Role,
    /// How it rounds.
    pub family: Family,
    /// It may draw from a generator.
    pub is_random: bool,
    /// Its lists hold independent problems, so that it can be called on a few at a time.
    pub is_batch: bool,
    /// It subtracts numbers near 1 inside, so that small results have an absolute error.
    pub cancels: bool,
    /// It returns positions, and may break ties as it likes.
    pub selects: bool,
    /// It raises on an index out of range.
    pub checks_indices: bool,
    /// It is part of a derivative.
    pub is_backward: bool,
    /// It adds whole rows, at the places that its one integer argument gives.
    pub adds_rows: bool,
    /// Its last tensor argument is a grid of coordinates.
    pub samples_grid: bool,
    /// It copies from the source pixel that a rounded coordinate falls on.
    pub picks_nearest: bool,
    /// It clamps its input between a scalar argument and 1 less that.
    pub clamps_near_one: bool,
    /// PyTorch can compute it from other ops, none of which runs its kernel.
    pub decomposes: bool,
    /// It raises on arguments that do not fit together, so it may be tried at smaller sizes.
    pub checks_sizes: bool,
    /// Where its derivative holds.
    pub domain: Domain,
    /// The only outputs with one right value. The others are scratch space or a free choice.
    defined: Option<&'static [usize]>,
}

const BOOKKEEPING: OpSet = OpSet(
    "_local_scalar_dense item is_nonzero is_pinned is_same_size is_set_to record_stream set \
     sym_size _assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors \
     _has_same_storage_numel _fused_sdp_choice",
);
/// These read the storage around a tensor, have no unique result, or mean another thing in float64.
const OPAQUE: OpSet = OpSet(
    "as_strided_copy as_strided_scatter _reshape_alias_copy view_copy pin_memory nextafter \
     linalg_eig linalg_eigvals _linalg_eigvals linalg_qr geqrf linalg_lstsq linalg_pinv \
     linalg_matrix_rank linalg_ldl_factor_ex max_unpool2d max_unpool3d mkldnn_rnn_layer \
     mkldnn_rnn_layer_backward _efficientzerotensor _fill_mem_eff_dropout_mask _scaled_mm \
     fractional_max_pool2d fractional_max_pool3d",
);
const COPIES: OpSet = OpSet(
    "copy _to_copy clone cat stack index index_select gather embedding take flip roll repeat \
     where masked_fill masked_select masked_scatter fill zero zeros zeros_like ones ones_like \
     new_zeros new_ones full full_like new_full scalar_tensor constant_pad_nd tril triu \
     slice_backward select_backward slice_scatter select_scatter index_copy index_fill \
     _new_zeros_with_same_feature_meta",
);
const ARITHMETIC: OpSet = OpSet(
    "add sub rsub mul div neg abs addcmul addcdiv lerp sqrt reciprocal relu threshold_backward \
     clamp clamp_min clamp_max maximum minimum _fused_sgd",
);
/// Like [`tables::ACCUMULATING`], these may add one term at a time.
const SERIAL: OpSet = OpSet(
    "embedding_dense_backward prod norm linalg_vector_norm dot vdot segment_reduce _embedding_bag \
     _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward \
     _weight_norm_interface _weight_norm_interface_backward",
);
const FUSED_UPDATES: OpSet = OpSet("_fused_adam _fused_adamw _fused_adagrad _fused_sgd");
/// Each stands for the ops that have it as a part of their names.
const CANCELLING: OpSet = OpSet(
    "gelu elu celu selu mish silu softplus log_sigmoid log_softmax logsumexp logaddexp logaddexp2 \
     logcumsumexp logit lgamma digamma polygamma erfc sinc hardswish hardsigmoid special igamma \
     igammac binary_cross_entropy soft_margin_loss ctc_loss attention cdist euclidean_dist \
     layer_norm group_norm",
);
const SELECTING: OpSet = OpSet(
    "argmax argmin max min sort argsort topk kthvalue median nanmedian mode cummax cummin \
     max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d",
);
const INDEX_CHECKING: OpSet = OpSet(
    "embedding embedding_dense_backward index index_select index_add index_put _index_put_impl \
     index_copy index_fill gather scatter scatter_add scatter_reduce take nll_loss_forward \
     nll_loss_backward nll_loss2d_forward nll_loss2d_backward cat sum",
);
/// Their later results are each kernel's choice, which a replay repeats and a reference may not.
const FIRST_OUTPUT_ONLY: OpSet = OpSet(
    "log_sigmoid_forward _linalg_eigh _linalg_det _linalg_solve_ex multilabel_margin_loss_forward \
     _unique _unique2 unique_dim",
);
/// With their `_backward` ops. Other decompositions call the op's own kernel in the end.
const DECOMPOSED: OpSet = OpSet(
    "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data _safe_softmax \
     native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training \
     native_group_norm native_layer_norm _fused_rms_norm _weight_norm_interface renorm \
     _prelu_kernel celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu \
     log_sigmoid_forward log_sigmoid_backward logit mish sigmoid silu softplus softshrink \
     tanh_backward threshold native_dropout_backward binary_cross_entropy \
     binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss \
     multi_margin_loss multilabel_margin_loss_forward nll_loss_forward nll_loss_backward \
     nll_loss2d_forward nll_loss2d_backward embedding_dense_backward _adaptive_avg_pool2d \
     max_pool2d_with_indices_backward reflection_pad1d reflection_pad2d reflection_pad3d \
     replication_pad1d replication_pad2d replication_pad3d im2col col2im unfold_backward \
     pixel_shuffle pixel_unshuffle channel_shuffle upsample_linear1d upsample_bilinear2d \
     upsample_trilinear3d upsample_bicubic2d upsample_nearest1d upsample_nearest2d \
     upsample_nearest3d grid_sampler_2d affine_grid_generator _euclidean_dist logsumexp \
     logaddexp logaddexp2 xlogy sinc mvlgamma lerp addcmul addcdiv addr linalg_cross linalg_vector_norm \
     _scaled_dot_product_flash_attention_for_cpu",
);
const SIZE_CHECKING: OpSet = OpSet(
    "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data _safe_softmax \
     native_layer_norm native_layer_norm_backward native_batch_norm native_batch_norm_backward \
     nll_loss_forward nll_loss_backward embedding_dense_backward sum mean var std logsumexp amax \
     linalg_vector_norm mse_loss max_pool2d_with_indices avg_pool2d \
     _scaled_dot_product_flash_attention_for_cpu",
);
/// Staircases, and picks from the middle of a tie, where a finite difference shows no kink.
const STEPPED: OpSet = OpSet("round floor ceil trunc median nanmedian kthvalue mode");
const SYMMETRIC: OpSet = OpSet("cholesky linalg_cholesky_ex _linalg_eigh linalg_matrix_sqrth");

impl AuditRule {
    /// Applies the tables to `op`, a full name, of which the tape knows `rule`.
    pub fn of(op: &str, parameters: &[String], rule: &Rule) -> AuditRule {
        let mut parts = op.split('.');
        let (namespace, full) = (parts.next().unwrap_or(""), parts.next().unwrap_or(""));
        let each = full.strip_prefix("_foreach_");
        let name = each.unwrap_or(full).trim_end_matches('_');
        let is_in = |table: OpSet| table.contains(name);
        let (is_pointwise, is_fused) = (rule.class == OpClass::Pointwise, is_in(FUSED_UPDATES));
        let (product, is_backward) = (Product::of(name), op.contains("backward"));
        let role = match namespace {
            _ if rule.class == OpClass::View => Role::Bookkeeping,
            "aten" if is_in(BOOKKEEPING) || is_in(tables::RESIZING) => Role::Bookkeeping,
            "aten" if is_in(tables::BLANK) => Role::Blank,
            "aten" if !is_in(OPAQUE) && !is_in(tables::STATEFUL) => Role::Computes,
            _ => Role::Opaque,
        };
        let family = match name {
            _ if is_in(COPIES) => Family::Copy,
            _ if is_in(ARITHMETIC) => Family::Arithmetic,
            // The other kinds of product do not promise one float32 sum for each result.
            _ if product == Some(Product::Matrix) || name == "linear_backward" => Family::Matmul,
            _ if product == Some(Product::Vector) || is_in(tables::ACCUMULATING) => Family::Serial,
            _ if is_in(SERIAL) || name.contains("avg_pool") => Family::Serial,
            _ if is_pointwise || is_fused || each.is_some() => Family::Pointwise,
            _ if name.contains("convolution") => Family::Convolution,
            _ if name.contains("upsample") || name.contains("grid") => Family::Resampling,
            _ => Family::Reduction,
        };
        let padded = format!("_{name}_");
        let defined: Option<&[usize]> = match name {
            _ if namespace != "aten" || is_in(FIRST_OUTPUT_ONLY) => Some(&[0]),
            _ if is_in(tables::RETURNS_WORKSPACE) => Some(&[0]),
            // Each result of a backward is a gradient, and its padding lies outside its elements.
            _ if tables::pads_results(name) && !is_backward => Some(&[0]),
            "_linalg_svd" => Some(&[1]),
            "_linalg_slogdet" => Some(&[0, 1]),
            _ => None,
        };
        AuditRule {
            op: op.into(),
            parameters: parameters.to_vec(),
            overwrites: rule.overwrites.clone(),
            role,
            family,
            is_random: rule.random,
            // One overload takes a scalar for each problem, packed into a tensor.
            is_batch: is_fused
                || (each.is_some() && !(name.starts_with("addc") && op.ends_with(".Tensor"))),
            cancels: CANCELLING.names().any(|it| padded.contains(&format!("_{it}_")))
                && !name.contains("log_softmax_backward"),
            selects: is_in(SELECTING),
            checks_indices: is_pointwise || is_in(INDEX_CHECKING),
            is_backward,
            adds_rows: matches!(name, "embedding_dense_backward" | "index_add"),
            samples_grid: name.contains("grid_sampler"),
            picks_nearest: name.contains("upsample_nearest"),
            clamps_near_one: matches!(name, "logit" | "logit_backward"),
            decomposes: each.is_none()
                && (is_in(DECOMPOSED) || DECOMPOSED.contains(name.trim_end_matches("_backward"))),
            checks_sizes: is_in(SIZE_CHECKING)
                || !matches!(family, Family::Serial | Family::Resampling | Family::Reduction),
            domain: match name {
                _ if is_backward || name.contains("fake_quant") => Domain::Empty,
                _ if name.contains("fused_moving_avg_obs") || is_in(STEPPED) => Domain::Empty,
                _ if name.contains("ctc_loss") => Domain::Normalized,
                _ if is_in(SYMMETRIC) => Domain::Symmetric,
                _ => Domain::Whole,
            },
            defined,
        }
    }

    /// Whether the output with this index has one right value.
    pub fn defines(&self, output: usize) -> bool {
        self.defined.is_none_or(|outputs| outputs.contains(&output))
    }

    /// Whether it brings in a tensor that was made from NumPy or from Python numbers.
    pub fn imports(&self) -> bool {
        self.op.starts_with("aten.lift_fresh")
    }

    /// Whether it is `detach`.
    pub fn detaches(&self) -> bool {
        self.op == "aten.detach.default"
    }

    /// Whether it is what `Tensor.to` and autocast call.
    pub fn casts(&self) -> bool {
        self.op == "aten._to_copy.default"
    }

    /// Whether it talks to other processes.
    pub fn communicates(&self) -> bool {
        let namespace = self.op.split('.').next().unwrap_or("");
        tables::C10D.contains(namespace) || matches!(namespace, "_dtensor" | "symm_mem")
    }

    /// Whether the host has no kernel for it, and the reference is made of other ops.
    pub fn has_stand_in(&self) -> bool {
        self.op == "aten.linear_backward.default"
    }

    /// Whether its schema has this parameter.
    pub fn takes(&self, parameter: &str) -> bool {
        self.parameters.iter().any(|own| own == parameter)
    }
}

/// Whether the autograd node with this name, as in `ViewBackward0`, only moves elements.
pub fn only_moves(node: &str) -> bool {
    const MOVING: OpSet = OpSet(
        "Alias AsStrided Clone Expand Permute ReshapeAlias Select Slice Squeeze T ToCopy \
         Transpose UnsafeView Unsqueeze View",
    );
    node.split_once("Backward").is_some_and(|(op, _)| MOVING.contains(op))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::{Replay, Schema};

    #[test]
    fn the_tape_and_the_audit_read_one_fact_each_in_its_own_way() {
        for (name, replay, role, defines_all) in [
            ("new_empty", Replay::Uninitialized, Role::Blank, true),
            ("_new_zeros_with_same_feature_meta", Replay::Always, Role::Computes, true),
            ("resize", Replay::Never, Role::Bookkeeping, true),
            ("from_file", Replay::Never, Role::Opaque, true),
            ("_embedding_bag", Replay::Never, Role::Computes, false),
            ("cudnn_batch_norm", Replay::FirstResult, Role::Computes, false),
            ("_flash_attention_backward", Replay::FirstResult, Role::Computes, true),
            ("log_sigmoid_forward", Replay::Always, Role::Computes, false),
        ] {
            let schema =
                Schema { namespace: "aten".into(), name: name.into(), ..Schema::default() };
            let rule = Rule::of(&schema);
            let audit = AuditRule::of(&format!("aten.{name}.default"), &[], &rule);
            assert_eq!((rule.replay, audit.role, audit.defines(1)), (replay, role, defines_all));
        }
    }
}
