//! Cuts large tensors up, so that copying and comparing use as many threads as the kernels do.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use lowtide_codec::fp8::Threads;

use crate::Spec;

static THREADS: Mutex<Threads> = Mutex::new(Threads { count: 1, team: None });

/// Sets the threads that every audit in the process may use.
pub fn set_threads(threads: Threads) {
    *THREADS.lock().unwrap_or_else(PoisonError::into_inner) = threads;
}

pub(crate) fn threads() -> Threads {
    *THREADS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Part of a tensor: its layout, and its bytes among the whole's.
pub(crate) type Slab = (Spec, Range<usize>);

/// Matching parts of two tensors of the same sizes. Those of the second ascend and do not overlap.
/// `None` if one thread should do it all.
pub(crate) fn slabs(first: &Spec, second: &Spec) -> Option<Vec<(Slab, Slab)>> {
    let dims = (0..second.sizes.len()).filter(|&dim| second.sizes[dim] > 1);
    let dim = dims.max_by_key(|&dim| second.strides[dim])?;
    let size = second.sizes[dim];
    let count = threads().for_elements(second.elements()).min(size);
    let cut = |spec: &Spec, rows: &Range<usize>| {
        let mut part = spec.clone();
        part.sizes[dim] = rows.len();
        let start = rows.start * spec.strides[dim] * spec.dtype.width();
        let end = start + part.span_bytes();
        (part, start..end)
    };
    (count > 1 && cut(second, &(0..1)).0.span() <= second.strides[dim]).then(|| {
        let rows = (0..count).map(|index| index * size / count..(index + 1) * size / count);
        rows.map(|rows| (cut(first, &rows), cut(second, &rows))).collect()
    })
}
