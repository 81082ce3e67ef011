//! Guesses at the memory and time of a forward op that cannot be, or has not been, measured.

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

    fn size_from_end(&self, back: usize) -> u64 {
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
    pub fn cautious_growth(
        self,
        inputs: &[&TensorShape],
        results: Option<u64>,
        workspace: u64,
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
                let unfolded = if widest == 8 { inputs[0].bytes() * taps as u64 } else { 0 };
                2 * widening * (sum(&|_| true) + results) + unfolded + workspace
            }
            OpClass::Attention | OpClass::Other => widening * (sum(&|_| true) + results),
        };
        results.saturating_add(scratch)
    }

    /// Nanoseconds on a typical accelerator, whose kernels a host timer cannot measure.
    pub fn roofline_nanos(self, inputs: &[&TensorShape], result: &TensorShape) -> u64 {
        const LAUNCH_NANOS: f64 = 5000.0;
        const BYTES_PER_NANO: f64 = 1500.0;
        let flops_per_nano = if result.item_bytes <= 2 { 200_000.0 } else { 20_000.0 };
        let multiply_adds_per_element = match (self, inputs) {
            (OpClass::Matmul, [.., right]) => {
                right.size_from_end(1.min(right.sizes.len().max(1) - 1))
            }
            (OpClass::Fp8Matmul, [left, ..]) => left.size_from_end(0),
            (OpClass::Convolution, [_, weight, ..]) => {
                weight.elements() / weight.sizes.first().map_or(1, |&n| n.max(1) as u64)
            }
            (OpClass::Attention, [_, key, ..]) => 2 * key.size_from_end(1),
            _ => 0,
        };
        let flops = 2.0 * multiply_adds_per_element as f64 * result.elements() as f64;
        let read = inputs.iter().map(|input| input.bytes().min(input.extent())).sum::<u64>();
        let read = if self == OpClass::Lookup { read.min(result.bytes()) } else { read };
        let traffic = (read + result.bytes()) as f64;
        (LAUNCH_NANOS + (flops / flops_per_nano).max(traffic / BYTES_PER_NANO)) as u64
    }
}

/// Nanoseconds for a compiled region on an accelerator. Its ops are not known, so it is charged for
/// its traffic at the rate of a transformer block, which its matrix products dominate.
pub fn compiled_nanos(inputs: &[&TensorShape], result_bytes: u64) -> u64 {
    const BYTES_PER_NANO: u64 = 200;
    20_000 + (inputs.iter().map(|input| input.bytes()).sum::<u64>() + result_bytes) / BYTES_PER_NANO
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

    #[test]
    fn a_matmul_costs_far_more_than_an_activation_of_its_size() {
        let square = shape(&[4096, 4096], &[4096, 1]);
        let matmul = OpClass::Matmul.roofline_nanos(&[&square, &square], &square);
        assert!(matmul > 50 * OpClass::Pointwise.roofline_nanos(&[&square], &square));
    }
}
