//! The facts that more than one product reads. Ops go by their functional names, as in `add`.

/// Names, apart by white space.
#[derive(Clone, Copy)]
pub(crate) struct OpSet(pub &'static str);

impl OpSet {
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.0.split_whitespace()
    }

    pub fn contains(self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }
}

/// They allocate without writing.
pub(crate) const BLANK: OpSet =
    OpSet("empty empty_like empty_strided empty_permuted new_empty new_empty_strided");
/// Views whose schemas do not say so. Of `set`, only the in-place form is one.
pub(crate) const ALIASING: OpSet = OpSet("_unsafe_view unsafe_split unsafe_split_with_sizes");
/// Tagged as views in their in-place forms, although they may move a storage.
pub(crate) const RESIZING: OpSet = OpSet("resize resize_as _resize_output");
/// Their results depend on more than their arguments.
pub(crate) const STATEFUL: OpSet = OpSet("_cudnn_init_dropout_state _pin_memory from_file");
/// All results but the first are workspaces for backward, which differ between runs.
pub(crate) const RETURNS_WORKSPACE: OpSet = OpSet(
    "_ctc_loss _cudnn_ctc_loss miopen_ctc_loss _embedding_bag _embedding_bag_forward_only \
     mkldnn_rnn_layer _cudnn_rnn miopen_rnn _lstm_mps",
);
/// The fused RNNs whose workspace is the result with this index, and is made again with the others.
pub(crate) const RECURRENT: (OpSet, usize) = (OpSet("mkldnn_rnn_layer _cudnn_rnn"), 3);
/// Scatters and scans. They add one term at a time, and on an accelerator in any order.
pub(crate) const ACCUMULATING: OpSet = OpSet(
    "index_add index_reduce index_put _index_put_impl _unsafe_index_put put scatter scatter_add \
     _unsafe_masked_index_put_accumulate scatter_reduce bincount cumsum cumprod logcumsumexp \
     _logcumsumexp",
);
/// The namespaces of `torch.distributed`'s collectives.
pub(crate) const C10D: OpSet = OpSet("c10d _c10d_functional c10d_functional");

/// The kinds of matrix product.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Product {
    /// Two matrices, or two batches of them.
    Matrix,
    /// A matrix and a vector.
    Vector,
    /// A batch of products, which are added up in the result's own dtype.
    Summed,
    /// At least one factor has 8 bits or fewer.
    Quantized,
    /// A product for each group of rows. What lies past the last group is left unwritten.
    Grouped,
}

impl Product {
    pub fn of(name: &str) -> Option<Product> {
        Some(match name {
            "mm" | "bmm" | "linear" | "addmm" | "baddbmm" | "_addmm_activation" => Product::Matrix,
            "mv" | "addmv" => Product::Vector,
            "addbmm" => Product::Summed,
            "_scaled_mm" | "_scaled_mm_v2" | "_int_mm" => Product::Quantized,
            "_weight_int8pack_mm" | "_weight_int4pack_mm" => Product::Quantized,
            "_grouped_mm" | "_scaled_grouped_mm" | "_scaled_grouped_mm_v2" => Product::Grouped,
            _ => return None,
        })
    }
}

pub(crate) fn is_attention(name: &str) -> bool {
    name.contains("attention")
}

/// Whether the results after the first may hold padding that was never written.
pub(crate) fn pads_results(name: &str) -> bool {
    (is_attention(name) && !name.ends_with("_for_cpu"))
        || matches!(name, "cudnn_batch_norm" | "miopen_batch_norm")
}
