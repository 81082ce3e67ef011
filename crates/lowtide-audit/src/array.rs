//! Tensors as host bytes. They are copied and converted here, so that no kernel under suspicion
//! has a hand in its own trial.

use crate::dtype::{load, store};
use crate::slabs::{slabs, threads};
use crate::spec::{RUN, for_each_run};
use crate::{Dtype, Spec};

/// A borrowed tensor. `bytes` begins at its first element.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct View<'a> {
    pub spec: &'a Spec,
    pub bytes: &'a [u8],
}

/// A [`View`] to write to.
#[allow(missing_docs)]
pub struct ViewMut<'a> {
    pub spec: &'a Spec,
    pub bytes: &'a mut [u8],
}

impl View<'_> {
    /// The components in row-major order.
    pub fn values(self) -> Vec<f64> {
        let dtype = self.spec.dtype;
        let mut values = vec![0.0; self.spec.elements() * dtype.width() / dtype.part().width()];
        for_each_run(self.spec, &self.spec.row_major(), |run| {
            load(dtype, self.bytes, run.first, &mut values[run.second.0..][..run.len]);
        });
        values
    }
}

impl ViewMut<'_> {
    /// Copies a tensor of the same sizes, converting between floating-point types.
    pub fn copy_from(&mut self, source: View<'_>) {
        let Some(slabs) = slabs(source.spec, self.spec) else { return self.copy_alone(source) };
        let (mut rest, mut done, mut jobs) = (&mut *self.bytes, 0, Vec::new());
        for ((from, taken), (spec, part)) in &slabs {
            let (bytes, after) = rest[part.start - done..].split_at_mut(part.len());
            (rest, done) = (after, part.end);
            jobs.push((
                View { spec: from, bytes: &source.bytes[taken.clone()] },
                ViewMut { spec, bytes },
            ));
        }
        threads().run(jobs, |(source, mut target)| target.copy_alone(source));
    }

    fn copy_alone(&mut self, source: View<'_>) {
        let (from, to) = (source.spec.dtype, self.spec.dtype);
        let (width, mut buffer) = (to.part().width(), [0.0; RUN]);
        for_each_run(source.spec, self.spec, |run| {
            let ((a, step_a), (b, step_b)) = (run.first, run.second);
            let mut copy = |a: usize, b: usize, len: usize| {
                self.bytes[b * width..][..len * width]
                    .copy_from_slice(&source.bytes[a * width..][..len * width]);
            };
            if from == to && (step_a, step_b) == (1, 1) {
                copy(a, b, run.len);
            } else if from == Dtype::I64 {
                // An `f64` cannot hold every one of these.
                (0..run.len).for_each(|index| copy(a + index * step_a, b + index * step_b, 1));
            } else {
                load(from, source.bytes, run.first, &mut buffer[..run.len]);
                store(to, self.bytes, run.second, &buffer[..run.len]);
            }
        });
    }
}

/// A copy of a tensor's values, and the layout that they had.
#[derive(Clone, Debug)]
pub struct Array {
    spec: Spec,
    /// How `bytes` is laid out.
    stored: Spec,
    bytes: Vec<u8>,
}

impl Array {
    /// Copies `source`.
    pub fn of(source: View<'_>) -> Array {
        Array::converted(source, source.spec.clone())
    }

    /// Copies `source` into a tensor of the same sizes that `spec` describes.
    pub fn converted(source: View<'_>, spec: Spec) -> Array {
        let stored = spec.packed();
        let mut bytes = vec![0; stored.span_bytes()];
        ViewMut { spec: &stored, bytes: &mut bytes }.copy_from(source);
        Array { spec, stored, bytes }
    }

    /// From components in row-major order.
    pub fn from_values(spec: Spec, values: &[f64]) -> Array {
        let stored = spec.row_major();
        let mut bytes = vec![0; stored.span_bytes()];
        store(spec.dtype, &mut bytes, (0, 1), values);
        Array { spec, stored, bytes }
    }

    /// The layout of the tensor that it stands for.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Its values, in some layout.
    pub fn view(&self) -> View<'_> {
        View { spec: &self.stored, bytes: &self.bytes }
    }

    /// A copy in `dtype`, with `change` applied to each component.
    pub(crate) fn map(&self, dtype: Dtype, mut change: impl FnMut(f64) -> f64) -> Array {
        let stored = Spec { dtype, ..self.stored.clone() };
        let (mut bytes, mut buffer) = (vec![0; stored.span_bytes()], [0.0; RUN]);
        for_each_run(&self.stored, &stored, |run| {
            let values = &mut buffer[..run.len];
            load(self.spec.dtype, &self.bytes, run.first, values);
            values.iter_mut().for_each(|value| *value = change(*value));
            store(dtype, &mut bytes, run.second, values);
        });
        Array { spec: Spec { dtype, ..self.spec.clone() }, stored, bytes }
    }

    /// The least and greatest finite components.
    pub(crate) fn range(&self) -> (f64, f64) {
        let (mut least, mut most) = (f64::INFINITY, f64::NEG_INFINITY);
        let mut buffer = [0.0; RUN];
        for_each_run(&self.stored, &self.stored, |run| {
            load(self.spec.dtype, &self.bytes, run.first, &mut buffer[..run.len]);
            for &value in &buffer[..run.len] {
                if value.is_finite() {
                    (least, most) = (least.min(value), most.max(value));
                }
            }
        });
        (least, most)
    }

    /// Its leading corner, laid out in the same manner.
    pub(crate) fn corner(&self, sizes: &[usize]) -> Array {
        if sizes == self.spec.sizes {
            return self.clone();
        }
        let corner = Spec { sizes: sizes.to_vec(), ..self.stored.clone() };
        Array::converted(View { spec: &corner, bytes: &self.bytes }, self.spec.relaid(sizes, true))
    }
}
