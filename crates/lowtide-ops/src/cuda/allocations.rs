//! What CUDA kernels allocate besides their results.
//!
//! The sizes are those that PyTorch's own host code asks for. Buffers of a few bytes are left out.

use super::Gpu;
use super::blas::CUBLASLT_WORKSPACE;
use crate::TensorShape;
use crate::tables::OpSet;

/// With more indices than this, the gradient of an embedding sorts them first.
const UNSORTED_INDICES: u64 = 3072;
/// The threads that an A100 runs at once. Other cards have within a few times as many.
const RESIDENT_THREADS: u64 = 108 * 2048;

/// Kernels that copy each argument that is not contiguous.
const CONTIGUOUS_INPUTS: OpSet = OpSet(
    "_fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _softmax \
     native_layer_norm native_layer_norm_backward",
);

/// The order of an op's blocks, with the bytes of the temporary ones.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Allocations {
    /// Taken before the results, and held to the end.
    pub before: Vec<u64>,
    /// So many of the first results are allocated after the others.
    pub late_results: usize,
    /// Taken after the results, and held to the end.
    pub after: Vec<u64>,
    /// Then each group is taken and given back.
    pub passing: Vec<Vec<u64>>,
    /// Then this is, unless the library keeps it.
    pub workspace: Option<u64>,
}

impl Allocations {
    /// For a call of the op `name`, whose first result is `result`.
    pub fn of(name: &str, inputs: &[&TensorShape], result: &TensorShape, gpu: Gpu) -> Allocations {
        let passing =
            |group: Vec<u64>| Allocations { passing: vec![group], ..Allocations::default() };
        match (name, inputs) {
            ("addmm" | "_addmm_activation", [bias, left, right]) => {
                let is_fused = bias.sizes.len() == 1 && right.sizes.iter().all(|&size| size > 1);
                product(
                    left,
                    right,
                    if is_fused { CUBLASLT_WORKSPACE } else { gpu.cublas_workspace() },
                )
            }
            ("mm" | "bmm" | "baddbmm" | "mv" | "addmv" | "dot", [.., left, right]) => {
                product(left, right, gpu.cublas_workspace())
            }
            // Dropout makes its mask first.
            ("native_dropout", _) => Allocations { late_results: 1, ..Allocations::default() },
            ("sum" | "mean", [input]) => passing(vec![staging(input, result)]),
            ("_softmax_backward_data", [gradient, _]) => passing(vec![gradient.bytes()]),
            ("_safe_softmax", [input]) => passing(vec![input.elements()]),
            ("embedding_dense_backward", [gradient, indices]) => {
                embedding_backward(gradient, indices.elements(), result)
            }
            (
                "_scaled_dot_product_flash_attention_backward",
                [gradient, query, key, _, out, ..],
            ) => flash_backward([gradient, out], query, key),
            ("_scaled_dot_product_efficient_attention", [query, ..]) => {
                // Wide heads in half precision are summed in float32.
                let is_wide = query.item_bytes == 2 && result.size_from_end(0) > 128;
                passing(vec![u64::from(is_wide) * result.elements() * 4])
            }
            ("_scaled_dot_product_efficient_attention_backward", [gradient, query, key, ..]) => {
                efficient_backward(gradient, query, key, gpu)
            }
            (name, _) if CONTIGUOUS_INPUTS.contains(name) => {
                let copied = inputs.iter().filter(|input| !is_contiguous(input));
                Allocations {
                    before: copied.map(|input| input.bytes()).collect(),
                    ..Allocations::default()
                }
            }
            _ => Allocations::default(),
        }
    }
}

fn is_contiguous(shape: &TensorShape) -> bool {
    let mut dimensions =
        shape.sizes.iter().zip(&shape.strides).rev().filter(|&(&size, _)| size != 1);
    let next =
        |expected, (size, &stride): (&i64, &i64)| (stride == expected).then(|| stride * size);
    dimensions.try_fold(1, next).is_some()
}

/// Batch, heads, length and head size.
fn dimensions(shape: &TensorShape) -> [u64; 4] {
    std::array::from_fn(|index| shape.sizes.get(index).map_or(1, |&size| size as u64))
}

/// Attention kernels want the heads of one position side by side.
fn copy_by_position(shape: &TensorShape) -> u64 {
    let mut swapped = shape.clone();
    if swapped.sizes.len() == 4 {
        swapped.sizes.swap(1, 2);
        swapped.strides.swap(1, 2);
    }
    if is_contiguous(&swapped) { 0 } else { shape.bytes() }
}

/// cuBLAS reads a matrix in place if its rows, or its columns, are dense and do not overlap.
fn product(left: &TensorShape, right: &TensorShape, workspace: u64) -> Allocations {
    let copy = |matrix: &TensorShape| match (&matrix.sizes[..], &matrix.strides[..]) {
        (&[.., rows, columns], &[.., down, across]) => {
            let by_rows = (across == 1 || columns == 1) && (down >= columns || rows == 1);
            let by_columns = (down == 1 || rows == 1) && (across >= rows || columns == 1);
            if by_rows || by_columns { 0 } else { matrix.bytes() }
        }
        _ => 0,
    };
    Allocations {
        after: vec![copy(right), copy(left)],
        workspace: Some(workspace),
        ..Allocations::default()
    }
}

/// A long sum over rows, as for a bias's gradient, is shared among thread blocks, and each of
/// their threads gets a place for a whole partial result. That can be more than the input.
fn staging(input: &TensorShape, result: &TensorShape) -> u64 {
    let outputs = result.elements();
    let rows = input.elements() / outputs.max(1);
    let innermost = input.strides.iter().zip(&input.sizes).rev().find(|(_, size)| **size != 1);
    let keeps_innermost =
        result.size_from_end(0) == input.size_from_end(0) && innermost.is_some_and(|it| *it.0 == 1);
    if outputs < 2 || rows == 0 || !keeps_innermost {
        return 0;
    }
    let vector = 1 << result.size_from_end(0).trailing_zeros().min(2);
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
    u64::from(blocks > 1) * input.item_bytes.max(4) * outputs * blocks * width * vector
}

fn embedding_backward(gradient: &TensorShape, indices: u64, table: &TensorShape) -> Allocations {
    let copy = if is_contiguous(gradient) { 0 } else { gradient.bytes() };
    if indices <= UNSORTED_INDICES {
        return Allocations { before: vec![copy], ..Allocations::default() };
    }
    let distinct = indices.min(table.elements() / table.size_from_end(0).max(1));
    let partial_sums = indices / 10 + distinct;
    let lists = [indices, distinct, distinct, partial_sums].map(|length| 8 * length);
    let sums = partial_sums * table.size_from_end(0) * table.item_bytes.max(4);
    Allocations {
        before: vec![copy, 8 * indices, 8 * indices],
        after: lists.into_iter().chain([sums]).collect(),
        ..Allocations::default()
    }
}

fn flash_backward(
    copied: [&TensorShape; 2],
    query: &TensorShape,
    key: &TensorShape,
) -> Allocations {
    let [batch, heads, length, size] = dimensions(query);
    let [_, key_heads, key_length, _] = dimensions(key);
    let rows = batch * heads * length.next_multiple_of(128);
    let width = if size <= 192 { size.next_multiple_of(32) } else { 256 };
    let ungrouped = u64::from(key_heads != heads) * batch * heads * key_length * size * 2;
    Allocations {
        before: copied.map(copy_by_position).into(),
        after: vec![4 * rows, 4 * rows * width, ungrouped, ungrouped],
        ..Allocations::default()
    }
}

fn efficient_backward(
    gradient: &TensorShape,
    query: &TensorShape,
    key: &TensorShape,
    gpu: Gpu,
) -> Allocations {
    let [batch, heads, length, size] = dimensions(query);
    let [_, key_heads, key_length, _] = dimensions(key);
    let (is_half, rows) = (query.item_bytes == 2, batch * heads * length);
    let mut floats = length.next_multiple_of(64) * size.next_multiple_of(64);
    // Each tile of the queries' gradient has a lock.
    floats += floats / 1024;
    if is_half && (size > 128 || gpu.capability < 80) {
        floats += 2 * key_length.next_multiple_of(64) * size.next_multiple_of(128);
    }
    let ungrouped = u64::from(key_heads != heads) * batch * heads * key_length * size;
    let workspace = vec![4 * rows, 4 * floats * batch * heads];
    let fuses_products = is_half && gpu.capability >= 80;
    let products = vec![4 * gradient.elements(), 4 * rows, 4 * rows];
    Allocations {
        before: vec![copy_by_position(gradient)],
        after: vec![ungrouped * key.item_bytes; 2],
        passing: if fuses_products { vec![workspace] } else { vec![products, workspace] },
        ..Allocations::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dense(sizes: &[i64]) -> TensorShape {
        TensorShape::dense(sizes, 4)
    }

    /// The figures are what PyTorch 2.16 asked its allocator for.
    #[test]
    fn large_temporaries_have_their_real_sizes() {
        assert_eq!(staging(&dense(&[8192, 2048]), &dense(&[1, 2048])), 113_246_208);
        assert_eq!(staging(&dense(&[600, 1000]), &dense(&[1, 1000])), 0);
        let sorted = embedding_backward(&dense(&[8000, 384]), 8000, &dense(&[5000, 384]));
        assert_eq!(sorted.after.last(), Some(&8_908_800));
        let heads = dense(&[3, 6, 200, 64]);
        assert_eq!(flash_backward([&heads; 2], &heads, &heads).after, [18_432, 1_179_648, 0, 0]);
        let gpu = Gpu::new("sm80", (2, 16), false).unwrap();
        assert_eq!(efficient_backward(&heads, &heads, &heads, gpu).passing[1], [14_400, 1_180_800]);
    }
}
