//! What CUDA kernels allocate besides their results.
//!
//! The sizes are those that PyTorch's own host code asks for. Buffers of a few bytes are left out.

use super::blas::CUBLASLT_WORKSPACE;
use super::{Gpu, Launch, buffers};
use crate::TensorShape;
use crate::tables::OpSet;

/// With more indices than this, the gradient of an embedding sorts them first.
const UNSORTED_INDICES: u64 = 3072;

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
    /// For an op whose buffers are not known, there are none.
    pub fn of(launch: Launch<'_>, gpu: Gpu) -> Allocations {
        Allocations::known(launch, gpu).unwrap_or_default()
    }

    pub(super) fn known(launch: Launch<'_>, gpu: Gpu) -> Option<Allocations> {
        let passing =
            |group: Vec<u64>| Allocations { passing: vec![group], ..Allocations::default() };
        let Launch { inputs, results, .. } = launch;
        let Some(result) = results.first() else {
            return buffers::temporaries(launch).map(passing);
        };
        Some(match (launch.functional_name(), inputs) {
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
            ("_softmax_backward_data", [gradient, output]) => {
                passing(vec![gradient.bytes(), copy(gradient), copy(output)])
            }
            ("_safe_softmax", [input]) => passing(vec![input.elements().max(copy(input))]),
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
            _ => passing(buffers::temporaries(launch)?),
        })
    }
}

fn copy(shape: &TensorShape) -> u64 {
    if is_contiguous(shape) { 0 } else { shape.bytes() }
}

pub(super) fn is_contiguous(shape: &TensorShape) -> bool {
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
            let is_odd_batch =
                matrix.sizes.len() == 3 && down != 1 && across != 1 && !is_contiguous(matrix);
            if (by_rows || by_columns) && !is_odd_batch { 0 } else { matrix.bytes() }
        }
        _ => 0,
    };
    Allocations {
        after: vec![copy(right), copy(left)],
        workspace: Some(workspace),
        ..Allocations::default()
    }
}

fn embedding_backward(gradient: &TensorShape, indices: u64, table: &TensorShape) -> Allocations {
    let copy = copy(gradient);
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
    let tile = if size > 64 { 128 } else { 64 };
    let mut floats = length.next_multiple_of(tile) * size.next_multiple_of(64);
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
        let sorted = embedding_backward(&dense(&[8000, 384]), 8000, &dense(&[5000, 384]));
        assert_eq!(sorted.after.last(), Some(&8_908_800));
        let heads = dense(&[3, 6, 200, 64]);
        assert_eq!(flash_backward([&heads; 2], &heads, &heads).after, [18_432, 1_179_648, 0, 0]);
        let gpu = Gpu::new("sm80", (2, 16), false).unwrap();
        assert_eq!(efficient_backward(&heads, &heads, &heads, gpu).passing[1], [14_400, 1_180_800]);
    }
}
