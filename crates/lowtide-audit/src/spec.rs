//! Everything about a tensor except its values, and how to walk two layouts side by side.

use std::sync::Arc;

use crate::Dtype;

/// Runs are cut to this many components, so that their `f64` copies stay in the first-level cache.
pub(crate) const RUN: usize = 512;

/// A strided tensor's metadata. Sizes, strides and the offset count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Spec {
    pub dtype: Dtype,
    pub sizes: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
    /// As in `cuda:0`; `None` for the host.
    pub device: Option<Arc<str>>,
    pub is_conj: bool,
    pub is_neg: bool,
}

impl Spec {
    /// A row-major tensor on the host.
    pub fn dense(dtype: Dtype, sizes: &[usize]) -> Spec {
        let mut strides = vec![1; sizes.len()];
        for dim in (1..sizes.len()).rev() {
            strides[dim - 1] = strides[dim] * sizes[dim].max(1);
        }
        let sizes = sizes.to_vec();
        Spec { dtype, sizes, strides, offset: 0, device: None, is_conj: false, is_neg: false }
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The elements from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        let reach = self.sizes.iter().zip(&self.strides);
        match self.elements() {
            0 => 0,
            _ => 1 + reach.map(|(size, stride)| (size - 1) * stride).sum::<usize>(),
        }
    }

    /// [`Spec::span`] in bytes.
    pub fn span_bytes(&self) -> usize {
        self.span() * self.dtype.width()
    }

    /// The same tensor in row-major order.
    pub fn row_major(&self) -> Spec {
        Spec { strides: Spec::dense(self.dtype, &self.sizes).strides, offset: 0, ..self.clone() }
    }

    pub(crate) fn is_row_major(&self) -> bool {
        let dense = Spec::dense(self.dtype, &self.sizes).strides;
        (0..dense.len()).all(|dim| self.sizes[dim] <= 1 || self.strides[dim] == dense[dim])
    }

    /// Whether the reference would be given the very same thing.
    pub(crate) fn is_as_for_reference(&self) -> bool {
        self.dtype.widened() == self.dtype && self.device.is_none() && self.is_row_major()
    }

    /// The same order of dimensions, and the same broadcasting, without gaps or overlap.
    pub fn packed(&self) -> Spec {
        self.relaid(&self.sizes, false)
    }

    /// A compact layout in which each element can change alone, as those of an expanded one cannot.
    pub fn unshared(&self) -> Spec {
        let is_dense = self.span() == self.elements() && !self.strides.contains(&0);
        if is_dense { self.packed() } else { self.row_major() }
    }

    /// What the reference is given in place of this tensor. It is contiguous, or a kernel's fault
    /// with strides would be in the reference too.
    pub fn for_reference(&self) -> Spec {
        Spec { dtype: self.dtype.widened(), device: None, ..self.row_major() }
    }

    /// This layout at other sizes. With `keeps_gaps`, a dimension that was padded stays so.
    pub(crate) fn relaid(&self, sizes: &[usize], keeps_gaps: bool) -> Spec {
        let mut order: Vec<usize> = (0..sizes.len()).collect();
        order.sort_by_key(|&dim| (self.strides[dim], self.sizes[dim] > 1, sizes.len() - dim));
        let (mut strides, mut old_extent, mut extent) = (vec![0; sizes.len()], 1, 1);
        for dim in order.into_iter().filter(|&dim| self.strides[dim] > 0 || self.sizes[dim] <= 1) {
            if keeps_gaps && self.sizes[dim] > 1 {
                extent *= self.strides[dim].div_ceil(old_extent);
                old_extent = self.strides[dim] * self.sizes[dim];
            }
            strides[dim] = extent;
            extent *= sizes[dim].max(1);
        }
        let offset = if keeps_gaps { self.offset } else { 0 };
        Spec { sizes: sizes.to_vec(), strides, offset, ..self.clone() }
    }
}

/// Some components of two tensors: for each tensor a start and a stride.
pub(crate) struct Run {
    pub first: (usize, usize),
    pub second: (usize, usize),
    pub len: usize,
}

/// Visits two tensors of the same sizes in the memory order of the second, which is visited only
/// once where it is broadcast.
pub(crate) fn for_each_run(first: &Spec, second: &Spec, mut visit: impl FnMut(Run)) {
    if second.elements() == 0 {
        return;
    }
    let parts = second.dtype.width() / second.dtype.part().width();
    let dims = (0..second.sizes.len())
        .map(|dim| (second.sizes[dim], first.strides[dim] * parts, second.strides[dim] * parts));
    let mut dims: Vec<_> =
        dims.chain([(parts, 1, 1)]).filter(|&(size, _, stride)| size > 1 && stride > 0).collect();
    dims.sort_by_key(|&(.., stride)| stride);
    dims.dedup_by(|outer, inner| {
        let continues = (outer.1, outer.2) == (inner.1 * inner.0, inner.2 * inner.0);
        inner.0 *= if continues { outer.0 } else { 1 };
        continues
    });
    let (inner, outer) = dims.split_first().unwrap_or((&(1, 1, 1), &[]));
    let (mut counters, mut a, mut b) = (vec![0; outer.len()], 0, 0);
    'rows: loop {
        for done in (0..inner.0).step_by(RUN) {
            let (first, second) = ((a + done * inner.1, inner.1), (b + done * inner.2, inner.2));
            visit(Run { first, second, len: RUN.min(inner.0 - done) });
        }
        for (counter, &(size, step_a, step_b)) in counters.iter_mut().zip(outer) {
            *counter += 1;
            if *counter < size {
                (a, b) = (a + step_a, b + step_b);
                continue 'rows;
            }
            (*counter, a, b) = (0, a - step_a * (size - 1), b - step_b * (size - 1));
        }
        return;
    }
}
