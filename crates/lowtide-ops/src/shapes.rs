//! Guesses at the memory of a forward op that cannot be, or has not been, measured.

use smallvec::SmallVec;

use crate::rules::OpClass;

/// What estimates need to know about a tensor argument.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TensorShape {
    /// In elements.
    pub sizes: SmallVec<[i64; 4]>,
    /// In elements.
    pub strides: SmallVec<[i64; 4]>,
    /// Bytes per element.
    pub item_bytes: u64,
}

impl TensorShape {
    /// The number of elements.
    pub fn elements(&self) -> u64 {
        self.sizes.iter().fold(1, |count, &size| count.saturating_mul(size as u64))
    }

    /// The bytes of a compact copy.
    pub fn bytes(&self) -> u64 {
        self.elements().saturating_mul(self.item_bytes)
    }

    /// Whether the elements fill one run of memory, without gaps or overlap.
    pub fn is_dense(&self) -> bool {
        let mut dimensions: SmallVec<[(i64, i64); 4]> =
            self.strides.iter().copied().zip(self.sizes.iter().copied()).collect();
        dimensions.retain(|&mut (_, size)| size != 1);
        dimensions.sort_unstable();
        let next = |expected, &(stride, size): &_| (stride == expected).then_some(stride * size);
        self.elements() == 0 || dimensions.iter().try_fold(1, next).is_some()
    }

    /// The bytes that a storage needs after the first element's offset.
    pub fn extent(&self) -> u64 {
        let last: i64 = self.sizes.iter().zip(&self.strides).map(|(n, step)| (n - 1) * step).sum();
        if self.elements() == 0 { 0 } else { (last as u64 + 1) * self.item_bytes }
    }

    pub(crate) fn size_from_end(&self, back: usize) -> u64 {
        self.sizes.iter().rev().nth(back).map_or(1, |&size| size as u64)
    }
}

impl OpClass {
    /// An upper bound on the result's bytes, where the inputs alone give one.
    pub fn result_bound(self, inputs: &[&TensorShape]) -> Option<u64> {
        if self != OpClass::Pointwise {
            return None;
        }
        let rank = inputs.iter().map(|input| input.sizes.len()).max()?;
        let size = |back| inputs.iter().map(|input| input.size_from_end(back)).max().unwrap_or(1);
        // Integers and booleans may be promoted to float32.
        let item_bytes = inputs.iter().map(|input| input.item_bytes).max()?.max(4);
        Some((0..rank).map(size).fold(item_bytes, u64::saturating_mul))
    }

    /// The most that an op is likely to allocate, given the bytes of its results if known.
    /// `is_tuned`: the device has a library of convolutions.
    pub fn cautious_growth(
        self,
        inputs: &[&TensorShape],
        results: Option<u64>,
        workspace: u64,
        is_tuned: bool,
    ) -> u64 {
        let sum = |counts: &dyn Fn(&TensorShape) -> bool| -> u64 {
            inputs.iter().filter(|input| counts(input)).map(|input| input.bytes()).sum()
        };
        let results = results.unwrap_or_else(|| 2 * sum(&|_| true));
        let widest = inputs.iter().map(|input| input.item_bytes).max().unwrap_or(0);
        // Half-precision kernels may work in float32.
        let widening = if widest == 2 { 2 } else { 1 };
        let scratch = match self {
            OpClass::View | OpClass::Lookup => 0,
            OpClass::Pointwise => {
                let promoted = inputs.iter().filter(|input| input.item_bytes != widest);
                promoted.map(|input| input.elements() * widest).sum()
            }
            OpClass::Matmul if widest == 2 => sum(&|_| true) + 2 * results + workspace,
            OpClass::Matmul => sum(&|input| !input.is_dense()) + workspace,
            OpClass::Fp8Matmul => 4 * sum(&|_| true) + 2 * results + workspace,
            OpClass::Convolution => {
                // Without a tuned kernel, as in float64, the input is unfolded once per tap.
                let taps = inputs.get(1).map_or(1, |w| w.sizes.iter().skip(2).product::<i64>());
                let unfolded =
                    if widest == 8 || !is_tuned { inputs[0].bytes() * taps as u64 } else { 0 };
                2 * widening * (sum(&|_| true) + results) + unfolded + workspace
            }
            OpClass::Attention | OpClass::Other => widening * (sum(&|_| true) + results),
        };
        results.saturating_add(scratch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(sizes: &[i64], strides: &[i64]) -> TensorShape {
        TensorShape { sizes: sizes.into(), strides: strides.into(), item_bytes: 4 }
    }

    #[test]
    fn gaps_and_overlap_are_not_dense() {
        assert!(shape(&[2, 1, 3], &[1, 99, 2]).is_dense());
        assert!(!shape(&[2, 3], &[4, 1]).is_dense());
        assert!(!shape(&[2, 3], &[0, 1]).is_dense());
        assert_eq!(shape(&[2, 3], &[4, 1]).extent(), 28);
    }

    #[test]
    fn an_outer_sum_is_larger_than_its_inputs() {
        let (column, row) = (shape(&[100, 1], &[1, 1]), shape(&[50], &[1]));
        assert_eq!(OpClass::Pointwise.result_bound(&[&column, &row]), Some(20_000));
    }
}
