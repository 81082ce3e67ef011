//! The temporary buffers of ops whose order of allocation does not matter.
//!
//! An op that is in no list here is unknown. `tests/mockgpu/estimates.py` holds all of them against
//! PyTorch's host code. Where that depends on values or on a library, these are upper bounds.

use super::Launch;
use super::allocations::is_contiguous;
use crate::TensorShape;
use crate::tables::{self, OpSet};

/// The threads that an A100 runs at once. Other cards have within a few times as many.
const RESIDENT_THREADS: u64 = 108 * 2048;
/// Rows up to this long are sorted in place.
const SHORT_SORT: u64 = 4096;
const INDEX: u64 = 8;

/// They allocate their results and nothing else.
const PLAIN: OpSet = OpSet(
    "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward _assert_async \
     _amp_foreach_non_finite_check_and_unscale _amp_update_scale _efficientzerotensor \
     _fused_adagrad _fused_adam _fused_adamw _fused_sgd _local_scalar_dense _prelu_kernel \
     _prelu_kernel_backward _resize_output _scaled_dot_product_flash_attention _to_copy \
     adaptive_max_pool2d_backward adaptive_max_pool3d_backward alias_copy arange as_strided_copy \
     avg_pool3d_backward binary_cross_entropy_backward block_diag cat cauchy complex \
     constant_pad_nd copy diag_embed diagonal_backward diagonal_copy diagonal_scatter elu_backward \
     embedding expand_copy exponential eye fill flip floor_divide full full_like gather gelu \
     gelu_backward geometric glu glu_backward grid_sampler_2d grid_sampler_2d_backward \
     grid_sampler_3d grid_sampler_3d_backward hardshrink_backward hardsigmoid_backward hardswish \
     hardswish_backward hardtanh_backward huber_loss_backward index_add index_copy index_fill index_select \
     leaky_relu_backward lift_fresh_copy linalg_cross linspace log_normal log_sigmoid_backward \
     log_sigmoid_forward logspace masked_fill max_pool3d_with_indices_backward mish_backward \
     mse_loss_backward narrow_copy native_dropout_backward new_full new_ones new_zeros \
     nll_loss_backward nll_loss_forward ones ones_like permute_copy polar rand rand_like randint \
     randint_like randn randn_like random repeat resize resize_as rot90 rsub scalar_tensor scatter \
     scatter_add select_backward select_scatter slice_backward slice_scatter \
     smooth_l1_loss_backward softplus_backward softshrink_backward squeeze_copy stack t_copy take \
     trace transpose_copy tril triu unfold_backward unfold_copy uniform unsqueeze_copy vdot \
     view_copy zero zeros zeros_like",
);
/// They also copy each argument that is not contiguous.
const COPYING: OpSet = OpSet(
    "_cdist_forward addbmm bucketize cummax cummin histc max_unpool2d max_unpool3d \
     nll_loss2d_backward nll_loss2d_forward searchsorted",
);
/// The same, unless its channels come last. Those that begin like these are meant too.
const SPATIAL: OpSet = OpSet(
    "_adaptive_avg_pool _batch_norm_with_update _native_batch_norm_legit _upsample adaptive_max_pool \
     avg_pool batch_norm_backward convolution max_pool native_batch_norm reflection_pad \
     replication_pad upsample",
);
/// They make one tensor as large as their arguments, broadcast, and reduce it.
const THROUGH_A_COPY: OpSet =
    OpSet("binary_cross_entropy dist huber_loss logsumexp mse_loss smooth_l1_loss");

/// The bytes of each, or `None` if they are not known.
pub(super) fn temporaries(launch: Launch<'_>) -> Option<Vec<u64>> {
    let (name, Launch { inputs, results, dims, .. }) = (launch.functional_name(), launch);
    let copies = |is_spatial: bool| {
        let stays = |it: &TensorShape| is_contiguous(it) || (is_spatial && is_channels_last(it));
        inputs.iter().filter(|it| !stays(it)).map(|it| it.bytes()).collect::<Vec<_>>()
    };
    let widest = inputs.iter().chain(results).map(|it| it.item_bytes).max().unwrap_or(0);
    let broadcast = broadcast_elements(inputs);
    Some(match (name, inputs, results) {
        _ if PLAIN.contains(name) || tables::BLANK.contains(name) => Vec::new(),
        _ if name.starts_with("_foreach_") => Vec::new(),
        _ if COPYING.contains(name) => copies(false),
        _ if SPATIAL.names().any(|it| name.starts_with(it)) => copies(true),
        ("bernoulli" | "normal", [] | [_], _) if launch.name.ends_with('_') => Vec::new(),
        ("bernoulli" | "normal", _, [result]) => vec![result.elements() * widest.max(4)],
        (_, [input, ..], [result]) if THROUGH_A_COPY.contains(name) => {
            let is_reduced = result.elements() < broadcast;
            vec![
                u64::from(is_reduced) * broadcast * widest,
                staging(input, dims, 4),
                result.bytes(),
            ]
        }
        ("binary_cross_entropy_with_logits", ..) => vec![broadcast * widest; inputs.len().min(3)],
        ("equal", [input, _], _) => vec![input.elements()],
        ("isinf", ..) => vec![broadcast * widest],
        ("allclose" | "ldexp", ..) => vec![broadcast * widest.max(4); 4],
        ("native_group_norm" | "native_group_norm_backward", [input, ..], _) => {
            let channels = input.sizes.iter().take(2).product::<i64>() as u64;
            [copies(false), vec![4 * channels; 5]].concat()
        }
        ("cumsum" | "cumprod" | "logcumsumexp", [input], [result]) => {
            let cast = if input.item_bytes == result.item_bytes { 0 } else { result.bytes() };
            vec![cast, if is_contiguous(input) { 0 } else { result.bytes() }]
        }
        ("sort", [input], _) => sort(input, dims.first().copied().unwrap_or(-1)),
        ("topk", [input], [values, indices]) => {
            let dim = dims.first().copied().unwrap_or(-1);
            if along(values, dim).0 > SHORT_SORT {
                [sort(values, dim), vec![values.bytes(), indices.bytes()]].concat()
            } else {
                // Long rows are shared among blocks of threads, and each block counts digits.
                let length = along(input, dim).0;
                let slices = if length < 400 { 0 } else { input.elements() / length };
                [copies(false), vec![input.elements() / 16, 1600 * slices]].concat()
            }
        }
        // It goes one dimension at a time.
        ("roll", [input], _) => {
            [copies(false), vec![input.bytes(); dims.len().saturating_sub(1)]].concat()
        }
        // The result starts out as large as the input, and moves if it has to grow.
        ("im2col" | "col2im", [input], [result]) => {
            let outgrown = u64::from(input.bytes() < result.bytes()) * input.bytes();
            [copies(false), vec![outgrown]].concat()
        }
        ("randperm", _, [result]) => vec![INDEX * result.elements(); 5],
        // The difference of each pair of rows.
        ("_cdist_backward", [pairs, rows, ..], _) => {
            let [batch, others] = [
                pairs.elements() / (pairs.size_from_end(0) * pairs.size_from_end(1)).max(1),
                pairs.size_from_end(0),
            ];
            let each = rows.size_from_end(0) * rows.size_from_end(1);
            let sizes = [batch, others, each].map(|it| it as i64);
            let differences = TensorShape::dense(&sizes, pairs.item_bytes);
            let summed = staging(&differences, &[1], pairs.item_bytes);
            [copies(false), vec![differences.bytes(), summed]].concat()
        }
        ("nonzero" | "masked_select", [.., mask], _) => {
            let positions =
                broadcast * INDEX * inputs.iter().map(|it| it.sizes.len()).max()? as u64;
            vec![if name == "nonzero" { 0 } else { positions }, mask.bytes()]
        }
        ("masked_scatter", [target, ..], _) => {
            [copies(false), vec![target.elements(), INDEX * target.elements()]].concat()
        }
        ("masked_scatter_backward", [input, ..], _) => {
            vec![input.bytes(), input.bytes(), INDEX * input.elements() * input.sizes.len() as u64]
        }
        ("index", [_, indices @ ..], _) => positions(indices),
        ("index_put" | "_index_put_impl", [target, indices @ .., values], _) => {
            let mut buffers = positions(indices);
            if launch.accumulates {
                // The positions are sorted, so that equal ones are added up in order.
                let count = broadcast_elements(indices);
                let spread = count.saturating_mul(target.elements()) / indexed(target, indices);
                let values =
                    if is_contiguous(values) && values.elements() >= spread { 0 } else { spread };
                buffers.extend([INDEX * count; 7]);
                buffers
                    .extend([values * widest, u64::from(!is_contiguous(target)) * target.bytes()]);
            }
            buffers
        }
        (_, [input], [result, ..]) => {
            let accumulator = accumulator(name)?.max(result.item_bytes);
            // Only half precision is widened as it is read.
            let is_cast = matches!(name, "sum" | "nansum" | "mean" | "prod" | "linalg_vector_norm")
                && input.item_bytes != result.item_bytes
                && (input.item_bytes, result.item_bytes) != (2, 4);
            let cast = u64::from(is_cast) * input.elements() * result.item_bytes;
            let copy = if matches!(name, "min" | "max" | "aminmax" | "argmin" | "argmax")
                && dims.is_empty()
            {
                copies(false)
            } else {
                Vec::new()
            };
            [copy, vec![cast, staging(input, dims, accumulator)]].concat()
        }
        _ => return None,
    })
}

/// The bytes in which a reduction carries one partial result.
fn accumulator(name: &str) -> Option<u64> {
    Some(match name {
        "all" | "any" => 1,
        "amax" | "amin" | "linalg_vector_norm" | "mean" | "nansum" | "norm" | "prod" | "sum" => 4,
        "aminmax" => 8,
        "argmax" | "argmin" | "max" | "min" | "std" | "std_mean" | "var" | "var_mean" => 16,
        _ => return None,
    })
}

fn is_channels_last(shape: &TensorShape) -> bool {
    shape.sizes.len() >= 4 && shape.is_dense() && shape.strides[1] == 1
}

fn broadcast_elements(shapes: &[&TensorShape]) -> u64 {
    let rank = shapes.iter().map(|it| it.sizes.len()).max().unwrap_or(0);
    let size = |back| shapes.iter().map(|it| it.size_from_end(back)).max().unwrap_or(1);
    (0..rank).map(size).fold(1, u64::saturating_mul)
}

/// The size and the stride of a dimension.
fn along(shape: &TensorShape, dim: i64) -> (u64, i64) {
    let index = dim.rem_euclid(shape.sizes.len().max(1) as i64) as usize;
    shape.sizes.get(index).map_or((1, 1), |&size| (size as u64, shape.strides[index]))
}

/// A mask becomes a list of positions for each of its dimensions, and narrow indices are widened.
fn positions(indices: &[&TensorShape]) -> Vec<u64> {
    let differ = indices.windows(2).any(|pair| pair[0] != pair[1]);
    let bytes = |index: &&TensorShape| match index.item_bytes {
        1 => (INDEX * index.sizes.len() as u64 + 1) * index.elements(),
        _ if differ => INDEX * broadcast_elements(indices),
        INDEX => 0,
        _ => INDEX * index.elements(),
    };
    indices.iter().map(bytes).collect()
}

/// The positions that `indices` choose among, if they stand for the first dimensions.
fn indexed(target: &TensorShape, indices: &[&TensorShape]) -> u64 {
    let count = indices.iter().map(|it| if it.item_bytes == 1 { it.sizes.len() } else { 1 }).sum();
    target.sizes.iter().take(count).product::<i64>().max(1) as u64
}

/// Long rows are made contiguous and go through a radix sort, which needs a second copy of
/// everything.
fn sort(input: &TensorShape, dim: i64) -> Vec<u64> {
    let ((length, stride), count) = (along(input, dim), input.elements());
    if length <= SHORT_SORT {
        return Vec::new();
    }
    let pair = input.item_bytes + INDEX;
    let mut buffers = match count / length {
        rows if rows == 1 || length >= 1_000_000 => vec![INDEX * length, (pair + 1) * length],
        ..128 => vec![2 * INDEX * count, input.bytes(), (pair + 1) * count],
        _ => vec![INDEX * count, pair * count],
    };
    if stride != 1 || !input.is_dense() {
        buffers.extend([input.bytes(), input.bytes(), INDEX * count]);
    }
    buffers
}

/// A long reduction over rows, as for a bias's gradient, is shared among thread blocks, and each
/// of their threads gets a place for a whole partial result. That can be more than the input.
fn staging(input: &TensorShape, dims: &[i64], accumulator: u64) -> u64 {
    let rank = input.sizes.len() as i64;
    let is_kept =
        |at: usize| !dims.is_empty() && dims.iter().all(|it| it.rem_euclid(rank) != at as i64);
    let spanning = (0..input.sizes.len()).filter(|&at| input.sizes[at] > 1);
    let innermost = spanning.clone().min_by_key(|&at| input.strides[at]);
    let Some(innermost) = innermost.filter(|&at| is_kept(at)) else { return 0 };
    let outputs: u64 =
        spanning.filter(|&at| is_kept(at)).map(|at| input.sizes[at] as u64).product();
    let rows = input.elements() / outputs;
    if rows == 0 {
        return 0;
    }
    let vector = 1 << input.sizes[innermost].trailing_zeros().min(2);
    let most_threads = 512 / vector;
    let fitted = |count: u64| 1 << count.clamp(1, most_threads).ilog2();
    let height = fitted(rows).min(most_threads / fitted(outputs / vector).min(32));
    let width = fitted(outputs / vector).min(most_threads / height);
    let (each, grid) = (rows.div_ceil(height), (outputs / vector).div_ceil(width));
    let room = RESIDENT_THREADS / (width * height);
    if each < 256 || grid > room {
        return 0;
    }
    let blocks = room.div_ceil(grid).clamp(each.div_ceil(256), each.div_ceil(16));
    u64::from(blocks > 1) * accumulator * outputs * blocks * width * vector
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The figures are what PyTorch 2.16 asked its allocator for.
    #[test]
    fn a_sum_over_many_rows_is_staged() {
        assert_eq!(staging(&TensorShape::dense(&[8192, 2048], 4), &[0], 4), 113_246_208);
        assert_eq!(staging(&TensorShape::dense(&[600, 1000], 4), &[0], 4), 0);
    }
}
