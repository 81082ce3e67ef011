//! What is known about each operator: whether it may run again, and what it writes.

use crate::class::OpClass;
use crate::custom;
use crate::tables::{self, OpSet, Product};

/// One formal argument of an operator.
#[derive(Clone, Debug)]
pub struct Argument {
    /// As in the schema.
    pub name: String,
    /// The library says that the op may write to it.
    pub mutable: bool,
    /// It is an `out=` argument.
    pub is_out: bool,
}

/// What the tensor library says about an operator.
#[derive(Clone, Debug, Default)]
pub struct Schema {
    /// As in `aten`.
    pub namespace: String,
    /// As in `add_`, without the overload.
    pub name: String,
    /// In order.
    pub arguments: Vec<Argument>,
    /// As in `pointwise`.
    pub tags: Vec<String>,
    /// It only ever returns aliases of its inputs. Composite ops such as `reshape` may copy.
    pub always_view: bool,
    /// It returns a tensor that is not one of its arguments.
    pub returns_fresh: bool,
    /// It is on the list of pure ops that may be replayed although they are not `aten`.
    pub trusted: bool,
}

/// Whether an op's results can be made again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replay {
    /// Never: its results are kept.
    Never,
    /// On the CPU only: other devices add in an order that varies, or leave bytes unwritten.
    OnHost,
    /// Only its first result; the others may hold padding that was never written.
    FirstResult,
    /// It allocates without writing, so it replays only if a later op overwrites all of it.
    Uninitialized,
    /// Always.
    Always,
}

/// What an in-place op does to the number of distinct elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Values {
    /// It leaves at most two.
    Two,
    /// With no other tensor among its arguments, it maps equal elements to equal elements.
    Mapped,
    /// Nothing is known.
    #[default]
    Any,
}

/// How the tape treats an operator.
#[derive(Clone, Debug)]
pub struct Rule {
    /// Its family.
    pub class: OpClass,
    /// Whether it may run again.
    pub replay: Replay,
    /// It is a custom op or Function, so `replay` holds only for calls that are proven to repeat.
    pub needs_proof: bool,
    /// For finding masks.
    pub values: Values,
    /// It only fills or copies, as code does before it hands a buffer to a kernel of its own.
    pub prepares: bool,
    /// It may work with complex numbers inside, even on real arguments.
    pub may_conjugate: bool,
    /// What it saves may be rounded, which changes its derivative by about as much.
    pub tolerates_quantizing: bool,
    /// It draws from a generator.
    pub random: bool,
    /// It returns a tensor that is not one of its arguments.
    pub returns_fresh: bool,
    /// Its results' sizes depend on its inputs' values.
    pub data_dependent: bool,
    /// For each argument, whether the op may write to it.
    pub writes: Vec<bool>,
    /// For each argument, whether the op sets every element without reading any.
    pub overwrites: Vec<bool>,
    /// An argument that, when true, keeps it from repeating: even the CPU kernel adds atomically,
    /// or cuDNN draws dropout masks from a state that it changes unseen.
    pub racy_switch: Option<usize>,
    /// It is a convolution, which is transposed if the argument with this index is true.
    pub transposed_switch: Option<usize>,
    /// It is a grouped product, which leaves unwritten what lies past the last of these offsets.
    pub group_offsets: Option<usize>,
    /// Which result is a workspace for backward. Only a part of it is the same in each run.
    pub workspace: Option<usize>,
    /// Which of its tensor arguments is the left factor of its product. A bias may come before.
    pub left_factor: usize,
    /// Its kernel is made of other ops, and may choose among them by `requires_grad`.
    pub is_compound: bool,
    /// It has no choice of algorithm or precision, so that few settings can change its bits.
    pub has_one_kernel: bool,
    /// It is a convolution, or a compiled region with one inside.
    pub convolves: bool,
    /// On an accelerator, each thread chooses a kernel for it and remembers that choice.
    pub is_thread_bound: bool,
}

/// What decides whether the kernels for one call of an op repeat.
#[derive(Clone, Copy, Debug, Default)]
pub struct Kernels {
    /// They are the CPU's.
    pub is_cpu: bool,
    /// They are ROCm's, whose matrix products may add atomically.
    pub is_rocm: bool,
    /// The op is a transposed convolution, which cuDNN may compute with atomic additions.
    pub is_transposed: bool,
}

const OVERWRITING: OpSet = OpSet(
    "fill_ zero_ copy_ bernoulli_ normal_ uniform_ exponential_ random_ cauchy_ log_normal_ \
     geometric_",
);
const PREPARING: OpSet = OpSet("zeros ones full zero_ fill_ clone copy_ _to_copy cat");
/// Like [`tables::ACCUMULATING`], these race on an accelerator, and are not tagged
/// `nondeterministic_bitwise`.
const RACING: OpSet = OpSet(
    "index_copy histc max_unpool2d max_unpool3d nll_loss2d_forward median nanmedian kthvalue",
);
/// Besides pointwise ops and lookups, these are PyTorch's own kernels and call no library.
const SINGLE_KERNELS: OpSet = OpSet(
    "clone copy _to_copy cat native_dropout native_layer_norm _fused_rms_norm _softmax \
     _log_softmax sum mean",
);
const LOOKUPS: OpSet = OpSet("embedding index index_select gather nll_loss_forward");
/// Any other derivative may magnify an error in what was saved. Attention and `log_softmax`
/// exponentiate it, `log` and `div` divide by it, `amax` compares it, and `tanh` cancels it.
const TOLERANT: OpSet = OpSet(
    "mul addcmul pow relu leaky_relu _prelu_kernel elu gelu silu mish hardswish softplus glu \
     _softmax _safe_softmax native_layer_norm native_group_norm native_batch_norm \
     _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm _fused_rms_norm \
     max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d",
);

impl Rule {
    /// Applies the tables.
    pub fn of(schema: &Schema) -> Rule {
        let is_aten = schema.namespace == "aten";
        let name = if is_aten { schema.name.as_str() } else { "" };
        let functional_name = name.strip_suffix('_').unwrap_or(name);
        let tagged = |tag: &str| schema.tags.iter().any(|own| own == tag);
        let is_fp8_linear = schema.namespace == "lowtide" && schema.name == "fp8_linear";
        let is_in = |table: OpSet| table.contains(functional_name);
        let only_metadata = tagged("inplace_view") && !is_in(tables::RESIZING);
        let product = Product::of(functional_name);
        let has_bias = product.is_some() && name.contains("add");
        let is_grouped = product == Some(Product::Grouped);
        let position = |name: &str| schema.arguments.iter().position(|arg| arg.name == name);
        let class = match name {
            _ if is_aten && (schema.always_view || only_metadata) => OpClass::View,
            _ if is_in(tables::ALIASING) || name == "set_" => OpClass::View,
            _ if matches!(schema.namespace.as_str(), "profiler" | "prim") => OpClass::View,
            _ if is_aten && tagged("pointwise") => OpClass::Pointwise,
            _ if is_in(LOOKUPS) => OpClass::Lookup,
            _ if product.is_some() => OpClass::Matmul,
            _ if is_fp8_linear => OpClass::Fp8Matmul,
            "convolution" | "_convolution" => OpClass::Convolution,
            _ if tables::is_attention(name) => OpClass::Attention,
            _ if is_in(tables::RECURRENT.0) => OpClass::Recurrent,
            _ => OpClass::Other,
        };
        let is_recurrent = class == OpClass::Recurrent;
        let needs_proof = class != OpClass::View && custom::may_be_proven(schema);
        let replay = match name {
            _ if !is_aten && !schema.trusted && !needs_proof => Replay::Never,
            _ if is_recurrent && schema.returns_fresh => Replay::Always,
            _ if is_in(tables::RETURNS_WORKSPACE) || is_in(tables::STATEFUL) => Replay::Never,
            _ if is_in(tables::RESIZING) || name == "record_stream" => Replay::Never,
            _ if tagged("nondeterministic_bitwise") => Replay::Never,
            _ if is_in(tables::BLANK) => Replay::Uninitialized,
            _ if is_in(tables::ACCUMULATING) || is_in(RACING) || is_grouped => Replay::OnHost,
            _ if tables::pads_results(name) => Replay::FirstResult,
            _ => Replay::Always,
        };
        let convolves = class == OpClass::Convolution || tagged("convolves");
        // These write without saying so, as batch norm does to its running statistics.
        let is_collective = tables::C10D.contains(&schema.namespace) || schema.namespace == "fsdp";
        let writes =
            |arg: &Argument| arg.mutable || is_collective || arg.name.starts_with("running_");
        let overwrites =
            |arg: &Argument| arg.is_out || (arg.name == "self" && OVERWRITING.contains(name));
        Rule {
            class,
            replay,
            needs_proof,
            values: match name {
                "bernoulli_" => Values::Two,
                "div_" | "mul_" => Values::Mapped,
                _ => Values::Any,
            },
            prepares: PREPARING.contains(name.trim_start_matches("new_").trim_end_matches("_like")),
            may_conjugate: !is_aten || ["linalg", "fft"].iter().any(|word| name.contains(word)),
            tolerates_quantizing: matches!(class, OpClass::Matmul | OpClass::Convolution)
                || is_in(TOLERANT),
            random: tagged("nondeterministic_seeded"),
            returns_fresh: schema.returns_fresh,
            data_dependent: tagged("dynamic_output_shape"),
            writes: schema.arguments.iter().map(writes).collect(),
            overwrites: schema.arguments.iter().map(overwrites).collect(),
            racy_switch: position(if is_recurrent { "dropout" } else { "accumulate" }),
            transposed_switch: position("transposed"),
            group_offsets: position("offs").filter(|_| is_grouped),
            workspace: is_recurrent.then_some(tables::RECURRENT.1),
            left_factor: usize::from(has_bias),
            is_compound: matches!(class, OpClass::Other | OpClass::Attention | OpClass::Recurrent)
                || name == "linear",
            has_one_kernel: matches!(class, OpClass::Pointwise | OpClass::Lookup)
                || replay == Replay::Uninitialized
                || is_in(SINGLE_KERNELS),
            convolves,
            // Nothing is known of what another library's op calls.
            is_thread_bound: convolves
                || name.contains("cudnn_attention")
                || !matches!(schema.namespace.as_str(), "aten" | "lowtide" | "compiled"),
        }
    }

    /// Whether another run on `kernels` gives the same bytes. `is_deterministic` is asked only if
    /// it matters.
    pub fn repeats_on<E>(
        &self,
        kernels: Kernels,
        is_deterministic: impl FnOnce() -> Result<bool, E>,
    ) -> Result<bool, E> {
        let is_product =
            matches!(self.class, OpClass::Matmul | OpClass::Fp8Matmul | OpClass::Convolution);
        match self.replay {
            Replay::Never => Ok(false),
            _ if kernels.is_cpu => Ok(true),
            Replay::OnHost => Ok(false),
            // PyTorch warns that on some versions of cuDNN, RNNs are not deterministic otherwise.
            _ if self.class == OpClass::Recurrent => is_deterministic(),
            _ if kernels.is_transposed || (kernels.is_rocm && is_product) => is_deterministic(),
            _ => Ok(true),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(qualified: &str, arguments: &[&str], tags: &[&str]) -> Rule {
        let (namespace, name) = qualified.split_once("::").unwrap();
        let argument = |&name: &&str| Argument { name: name.into(), mutable: false, is_out: false };
        Rule::of(&Schema {
            namespace: namespace.into(),
            name: name.into(),
            arguments: arguments.iter().map(argument).collect(),
            tags: tags.iter().map(|&tag| tag.into()).collect(),
            returns_fresh: true,
            ..Schema::default()
        })
    }

    #[test]
    fn only_what_is_known_to_repeat_is_replayed() {
        for (op, replay) in [
            ("aten::mm", Replay::Always),
            ("mine::all_reduce", Replay::Never),
            ("aten::_ctc_loss", Replay::Never),
            ("aten::index_add_", Replay::OnHost),
            ("aten::empty_like", Replay::Uninitialized),
            ("aten::_scaled_dot_product_efficient_attention", Replay::FirstResult),
            ("aten::_scaled_dot_product_flash_attention_for_cpu", Replay::Always),
        ] {
            assert_eq!(rule(op, &[], &[]).replay, replay, "{op}");
        }
    }

    #[test]
    fn kernels_that_may_add_atomically_repeat_only_where_that_is_ruled_out() {
        let cpu = Kernels { is_cpu: true, is_transposed: true, ..Kernels::default() };
        let (cuda, rocm) = (Kernels::default(), Kernels { is_rocm: true, ..Kernels::default() });
        let transposed = Kernels { is_transposed: true, ..cuda };
        for (op, kernels, by_default, when_deterministic) in [
            ("aten::convolution", cpu, true, true),
            ("aten::convolution", cuda, true, true),
            ("aten::convolution", transposed, false, true),
            ("aten::mm", cuda, true, true),
            ("aten::mm", rocm, false, true),
            ("aten::gelu", rocm, true, true),
            ("aten::cumprod_", cuda, false, false),
            ("aten::_logcumsumexp", cuda, false, false),
            ("aten::_grouped_mm", cuda, false, false),
            ("aten::mkldnn_rnn_layer", cpu, true, true),
            ("aten::_cudnn_rnn", cuda, false, true),
            ("aten::miopen_rnn", rocm, false, false),
            ("aten::_lstm_mps", cuda, false, false),
        ] {
            let repeats = |is_on| rule(op, &[], &[]).repeats_on(kernels, || Ok::<_, ()>(is_on));
            assert_eq!((repeats(false), repeats(true)), (Ok(by_default), Ok(when_deterministic)));
        }
    }

    #[test]
    fn cudnns_dropout_does_not_repeat() {
        let cudnn = rule("aten::_cudnn_rnn", &["input", "dropout", "dropout_state"], &[]);
        assert_eq!((cudnn.racy_switch, cudnn.workspace), (Some(1), Some(3)));
    }

    #[test]
    fn undeclared_writes_are_known() {
        let statistics = rule("aten::batch_norm_update_stats", &["input", "running_mean"], &[]);
        assert_eq!(statistics.writes, [false, true]);
        assert_eq!(rule("c10d::allreduce_", &["tensors"], &[]).writes, [true]);
    }

    #[test]
    fn resizing_is_not_a_view() {
        assert_eq!(rule("aten::t_", &[], &["inplace_view"]).class, OpClass::View);
        assert_eq!(rule("aten::resize_", &[], &["inplace_view"]).class, OpClass::Other);
    }
}
