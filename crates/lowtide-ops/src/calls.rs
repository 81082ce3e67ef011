//! Facts about an op that depend on how it is called.

use lowtide_units::{Bytes, Nanos};

use crate::rules::{Replay, Rule};
use crate::shapes::TensorShape;

/// A compiled region's result is small if the largest is this many times its size.
const SMALL_RESULT: u64 = 24;
/// Below this size, finding a batch's statistics again is as quick as handing them over.
const SMALLEST_BATCH: u64 = 256 << 10;
/// The meter does not see kept statistics, so a batch has to be this many times the size of each.
const SMALL_STATISTIC: u64 = 256;

/// Whether the op with this full name changes a tensor's type or device.
pub fn is_cast(name: &str) -> bool {
    name == "aten._to_copy.default"
}

/// How an op turns scores into probabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Normalizing {
    /// As a cross entropy does, so that the scores are logits.
    Loss,
    /// As attention does too.
    Softmax,
}

/// That of the op with this full name, if it does so.
pub fn normalizing(name: &str) -> Option<Normalizing> {
    match name.strip_prefix("aten.")?.split('.').next()? {
        "_log_softmax" | "nll_loss_forward" | "nll_loss2d_forward" => Some(Normalizing::Loss),
        "_softmax" | "logsumexp" => Some(Normalizing::Softmax),
        _ => None,
    }
}

/// What the CPU takes to make a batch norm's result from its `statistics`, which are of these
/// sizes. `None` for any other op, and for layouts and types that the kernel rounds differently.
pub fn normalizing_nanos(
    name: &str,
    inputs: &[&TensorShape],
    statistics: [Bytes; 2],
) -> Option<Nanos> {
    let (batch, vectors) =
        inputs.split_first().filter(|_| name == "aten.native_batch_norm.default")?;
    let has_statistics = statistics == [Bytes(4 * *batch.sizes.get(1)? as u64); 2];
    let is_plain = (batch.is_contiguous() || batch.is_channels_last())
        && vectors.iter().all(|it| it.sizes.len() == 1 && it.is_contiguous())
        && inputs.iter().all(|it| it.item_bytes == 4);
    let is_large = batch.bytes() >= SMALLEST_BATCH.max(SMALL_STATISTIC * statistics[0].0);
    (has_statistics && is_plain && is_large).then(|| Nanos(50_000 + batch.bytes() / 8))
}

/// Whether its derivative is still close if what it saves is quantized. That of a power below one
/// divides by what was saved, so a power needs its `exponent`.
pub fn tolerates_quantizing(
    name: &str,
    rule: &Rule,
    exponent: impl FnOnce() -> Option<f64>,
) -> bool {
    let is_mild = || name.ends_with(".Tensor_Scalar") && exponent() >= Some(1.0);
    rule.tolerates_quantizing && (!name.starts_with("aten.pow") || is_mild())
}

/// Whether the op writes every byte of its result with this index.
pub fn writes_whole_result(rule: &Rule, index: usize) -> bool {
    index == 0 || rule.replay != Replay::FirstResult
}

/// The same for a region compiled for an accelerator. Among its small results are fused attention's
/// seeds and row sums, which are partly never written.
pub fn writes_whole_compiled_result(bytes: Bytes, largest: Bytes) -> bool {
    bytes > largest / SMALL_RESULT
}
