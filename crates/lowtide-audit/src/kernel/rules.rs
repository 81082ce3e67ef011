//! What is known about each operator: whether it has a reference, and how it rounds.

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

/// How an audit treats an operator.
#[derive(Clone, Debug)]
pub struct Rule {
    /// As in `aten.add_.Tensor`.
    pub op: String,
    /// The names in its schema.
    pub parameters: Vec<String>,
    /// What is done with it.
    pub role: Role,
    /// How it rounds.
    pub family: Family,
    /// It may draw from a generator.
    pub is_random: bool,
    /// Its lists hold independent problems, so that it can be called on a few at a time.
    pub is_batch: bool,
    /// It subtracts numbers near 1 inside, so that small results have an absolute error.
    pub(crate) cancels: bool,
    /// It returns positions, and may break ties as it likes.
    pub(crate) selects: bool,
    /// It raises on an index out of range.
    pub(crate) checks_indices: bool,
    /// The only outputs with one right value. The others are scratch space or a free choice.
    defined: Option<&'static [usize]>,
}

const BOOKKEEPING: &str = "_local_scalar_dense item is_nonzero is_pinned is_same_size is_set_to \
    record_stream resize resize_as _resize_output set _unsafe_view unsafe_split sym_size \
    unsafe_split_with_sizes _assert_async _assert_scalar _assert_tensor_metadata \
    _linalg_check_errors _has_same_storage_numel _fused_sdp_choice";
const BLANK: &str = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided \
    _new_zeros_with_same_feature_meta";
/// These read the storage around a tensor, have no unique result, or mean another thing in float64.
const OPAQUE: &str = "as_strided_copy as_strided_scatter _reshape_alias_copy view_copy from_file \
    _pin_memory pin_memory nextafter linalg_eig linalg_eigvals _linalg_eigvals linalg_qr geqrf \
    linalg_lstsq linalg_pinv linalg_matrix_rank linalg_ldl_factor_ex max_unpool2d max_unpool3d \
    mkldnn_rnn_layer mkldnn_rnn_layer_backward _cudnn_init_dropout_state _efficientzerotensor \
    _fill_mem_eff_dropout_mask _scaled_mm";
const COPIES: &str = "copy _to_copy clone cat stack index index_select gather embedding take flip \
    roll repeat where masked_fill masked_select masked_scatter fill zero zeros zeros_like ones \
    ones_like new_zeros new_ones full full_like new_full scalar_tensor constant_pad_nd tril triu \
    slice_backward select_backward slice_scatter select_scatter index_copy index_fill";
const ARITHMETIC: &str = "add sub rsub mul div neg abs addcmul addcdiv lerp sqrt reciprocal relu \
    threshold_backward clamp clamp_min clamp_max maximum minimum _fused_sgd";
const MATMULS: &str = "mm addmm bmm baddbmm _addmm_activation linear linear_backward";
const SERIAL: &str = "embedding_dense_backward index_add index_put _index_put_impl index_reduce \
    _unsafe_index_put _unsafe_masked_index_put_accumulate scatter scatter_add scatter_reduce put \
    bincount cumsum cumprod prod logcumsumexp norm linalg_vector_norm dot vdot mv addmv \
    _embedding_bag _embedding_bag_forward_only _embedding_bag_backward segment_reduce \
    _embedding_bag_dense_backward _weight_norm_interface _weight_norm_interface_backward";
const CANCELLING: &str = "gelu elu celu selu mish silu softplus log_sigmoid log_softmax logsumexp \
    logaddexp logaddexp2 logcumsumexp logit lgamma digamma polygamma erfc sinc hardswish \
    hardsigmoid binary_cross_entropy soft_margin_loss ctc_loss special igamma igammac attention \
    cdist euclidean_dist layer_norm group_norm";
const SELECTING: &str = "argmax argmin max min sort argsort topk kthvalue median nanmedian mode \
    cummax cummin max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d \
    adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d";
const INDEX_CHECKING: &str = "embedding embedding_dense_backward index index_select index_add \
    index_put _index_put_impl index_copy index_fill gather scatter scatter_add scatter_reduce take \
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward cat sum";
const FIRST_OUTPUT_ONLY: &str = "_ctc_loss _cudnn_ctc_loss miopen_ctc_loss _embedding_bag \
    _embedding_bag_forward_only log_sigmoid_forward _linalg_eigh _linalg_det _linalg_solve_ex \
    _cudnn_rnn miopen_rnn _lstm_mps mkldnn_rnn_layer cudnn_batch_norm miopen_batch_norm \
    multilabel_margin_loss_forward _unique _unique2 unique_dim";

impl Rule {
    /// Applies the tables above to `op`, a full name. Views and pointwise ops are as PyTorch says.
    pub fn of(op: &str, parameters: &[String], traits: [bool; 3]) -> Rule {
        let [is_view, is_pointwise, is_random] = traits;
        let mut parts = op.split('.');
        let (namespace, full) = (parts.next().unwrap_or(""), parts.next().unwrap_or(""));
        let each = full.strip_prefix("_foreach_");
        let name = each.unwrap_or(full).trim_end_matches('_');
        let is_in = |table: &str| table.split_whitespace().any(|entry| entry == name);
        let is_fused =
            ["_fused_adam", "_fused_adamw", "_fused_adagrad", "_fused_sgd"].contains(&name);
        let role = match namespace {
            _ if is_view => Role::Bookkeeping,
            "aten" if is_in(BOOKKEEPING) => Role::Bookkeeping,
            "aten" if is_in(BLANK) => Role::Blank,
            "aten" if !is_in(OPAQUE) => Role::Computes,
            _ => Role::Opaque,
        };
        let family = match name {
            _ if is_in(COPIES) => Family::Copy,
            _ if is_in(ARITHMETIC) => Family::Arithmetic,
            _ if is_in(MATMULS) => Family::Matmul,
            _ if is_in(SERIAL) || name.contains("avg_pool") => Family::Serial,
            _ if is_pointwise || is_fused || each.is_some() => Family::Pointwise,
            _ if name.contains("convolution") => Family::Convolution,
            _ if name.contains("upsample") || name.contains("grid") => Family::Resampling,
            _ => Family::Reduction,
        };
        let padded = format!("_{name}_");
        let is_fused_attention = name.contains("attention") && !name.contains("backward");
        let defined: Option<&[usize]> = match name {
            _ if namespace != "aten" || is_in(FIRST_OUTPUT_ONLY) => Some(&[0]),
            _ if is_fused_attention && !name.ends_with("_for_cpu") => Some(&[0]),
            "_linalg_svd" => Some(&[1]),
            "_linalg_slogdet" => Some(&[0, 1]),
            _ => None,
        };
        Rule {
            op: op.into(),
            parameters: parameters.to_vec(),
            role,
            family,
            is_random,
            // One overload takes a scalar for each problem, packed into a tensor.
            is_batch: is_fused
                || (each.is_some() && !(name.starts_with("addc") && op.ends_with(".Tensor"))),
            cancels: CANCELLING.split_whitespace().any(|it| padded.contains(&format!("_{it}_")))
                && !name.contains("log_softmax_backward"),
            selects: is_in(SELECTING),
            checks_indices: is_pointwise || is_in(INDEX_CHECKING),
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

    /// Whether the host has no kernel for it, and the reference is made of other ops.
    pub fn has_stand_in(&self) -> bool {
        self.op == "aten.linear_backward.default"
    }

    pub(crate) fn takes(&self, parameter: &str) -> bool {
        self.parameters.iter().any(|own| own == parameter)
    }
}
