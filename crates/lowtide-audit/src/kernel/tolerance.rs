//! How much rounding error a call may have, from its dtypes and the length of its sums.

use lowtide_ops::Family;

use super::{Call, Case};
use crate::{Array, Dtype, Spec};

/// Blocked and pairwise sums gain no more error past this many terms.
const LONGEST_BLOCKED_SUM: f64 = (1 << 18) as f64;

/// The part of the tolerance that does not depend on values.
#[derive(Clone, Debug)]
pub struct Tolerance {
    family: Family,
    /// The least precise dtype that the op reads, writes or is allowed to compute in.
    pub(crate) precision: Dtype,
    largest_operand: usize,
    longest_dim: usize,
    /// For products and convolutions, the most terms in one result.
    inner: usize,
    /// For an op that adds rows by index, how often the commonest index occurs, if that is known.
    repeats: Option<usize>,
}

impl Tolerance {
    /// `reduced` is the dtype to which the device may round this op's inputs, as with TF32.
    pub fn new<'a>(
        call: &Call,
        operands: impl Iterator<Item = &'a Spec> + Clone,
        outputs: impl Iterator<Item = &'a Spec>,
        reduced: Option<Dtype>,
    ) -> Tolerance {
        let dtypes = operands.clone().chain(outputs).map(|spec| spec.dtype).chain(reduced);
        let family = call.rule.family;
        let longest_dim = operands.clone().flat_map(|it| &it.sizes).copied().max().unwrap_or(1);
        let per = |spec: &Spec, dim: usize| spec.elements() / spec.sizes[dim].max(1);
        let images = operands.clone().filter(|spec| spec.sizes.len() > 2);
        let inner = match family {
            Family::Convolution if call.rule.is_backward => images.map(|spec| per(spec, 1)).max(),
            Family::Convolution => images.last().map(|weight| per(weight, 0).max(per(weight, 1))),
            _ => None,
        };
        Tolerance {
            family,
            precision: dtypes.fold(Dtype::Bool, Dtype::coarser),
            largest_operand: operands.map(Spec::elements).max().unwrap_or(1),
            longest_dim,
            inner: inner.unwrap_or(longest_dim),
            repeats: None,
        }
    }

    /// The tolerance for a smaller or wider form of the same call.
    pub(crate) fn for_case(&self, case: &Case) -> Tolerance {
        let operands = case.operands.iter().map(Array::spec);
        Tolerance::new(&case.call, operands, std::iter::empty(), Some(self.precision))
    }

    /// The tolerance against a decomposition, which may hold constants and coordinates in float32.
    pub(crate) fn for_decomposition(&self) -> Tolerance {
        Tolerance { precision: self.precision.coarser(Dtype::F32), ..self.clone() }
    }

    /// Whether a running sum in the working precision could lose a good part of `output`.
    pub(crate) fn has_long_sums(&self, output: &Spec) -> bool {
        output.dtype.rounds() && self.terms(output) * self.precision.epsilon() >= 0.25
    }

    /// A tighter tolerance, from the indices in `case`.
    pub(crate) fn knowing(&self, case: &Case) -> Tolerance {
        let adds_rows = case.call.rule.adds_rows;
        let indices = case.operands.iter().find(|it| adds_rows && !it.spec().dtype.rounds());
        let repeats = indices.and_then(|indices| {
            let mut sorted = indices.view().values();
            sorted.sort_unstable_by(f64::total_cmp);
            sorted.chunk_by(|a, b| a == b).map(<[f64]>::len).max()
        });
        Tolerance { repeats, ..self.clone() }
    }

    /// An upper estimate of the terms that are added for one element of `output`.
    fn terms(&self, output: &Spec) -> f64 {
        let folded = self.largest_operand / output.elements().max(1);
        match self.family {
            Family::Copy | Family::Arithmetic | Family::Pointwise => 1.0,
            Family::Matmul | Family::Convolution => self.inner as f64,
            // Every row of the source may land on one row of the result.
            Family::Serial => {
                let rows = self.largest_operand / output.sizes.last().map_or(1, |&it| it.max(1));
                self.repeats.unwrap_or(rows.max(folded).max(self.longest_dim)) as f64
            }
            Family::Resampling | Family::Reduction => folded.max(self.longest_dim) as f64,
        }
    }

    /// The relative error that kernels usually stay within.
    pub fn usual(&self, output: &Spec) -> f64 {
        let epsilon = self.precision.epsilon();
        let growth = 4.0 * self.terms(output).min(LONGEST_BLOCKED_SUM).sqrt();
        match self.family {
            _ if !output.dtype.rounds() => 0.0,
            Family::Copy => epsilon,
            _ if self.precision.is_half() => 2.0 * epsilon + growth * Dtype::F32.epsilon(),
            Family::Arithmetic => 4.0 * epsilon,
            _ => (32.0 + growth) * epsilon,
        }
    }

    /// The relative error that the least careful honest kernel may reach.
    pub(crate) fn worst(&self, output: &Spec) -> f64 {
        let (epsilon, terms) = (self.precision.epsilon(), self.terms(output));
        let extra = match self.family {
            Family::Copy | Family::Arithmetic => 0.0,
            Family::Resampling => 4.0 * terms,
            Family::Pointwise | Family::Matmul => 2.0,
            // Some kernels keep their running sums in 16 bits. A trial sets a bound on the loss.
            Family::Convolution | Family::Serial | Family::Reduction => terms.sqrt(),
        };
        if output.dtype.rounds() { self.usual(output) + extra * epsilon } else { 0.0 }
    }

    /// More, relative to the result alone: equal terms round the same way each time they are added.
    pub(crate) fn drift(&self, output: &Spec) -> f64 {
        let terms = if self.family == Family::Serial { self.terms(output) } else { 0.0 };
        terms / 4.0 * self.precision.epsilon()
    }
}
