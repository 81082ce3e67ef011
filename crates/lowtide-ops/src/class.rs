//! Families of ops, and guesses at the memory of a forward op that has not been measured.

use crate::shapes::TensorShape;

/// Families of ops with similar cost and scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpClass {
    /// Changes no bytes and allocates nothing.
    View,
    /// One result element for each element of the broadcast inputs.
    Pointwise,
    /// Picks elements from an input that may be far larger than the result.
    Lookup,
    /// A matrix product, possibly batched and with a bias.
    Matmul,
    /// The product of an FP8 layer, which may decode its operands as it goes.
    Fp8Matmul,
    /// A convolution.
    Convolution,
    /// Fused attention.
    Attention,
    /// One or more layers of a fused RNN, over a whole sequence.
    Recurrent,
    /// Anything else.
    Other,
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
            // Its workspace has each step's gates and states, which the meta device leaves out.
            OpClass::Recurrent => {
                let rows = inputs[0].elements() / inputs[0].size_from_end(0).max(1);
                let sides = recurrent_weights(inputs).flat_map(|weight| &weight.sizes);
                let per_row = sides.sum::<i64>() as u64;
                2 * (4 * rows * per_row + sum(&|_| true)) + workspace
            }
            OpClass::Attention | OpClass::Other => widening * (sum(&|_| true) + results),
        };
        results.saturating_add(scratch)
    }
}

/// The matrices among a fused RNN's arguments after the input. A single layer's states count too.
pub(crate) fn recurrent_weights<'a>(
    inputs: &[&'a TensorShape],
) -> impl Iterator<Item = &'a TensorShape> {
    inputs.iter().skip(1).copied().filter(|input| input.sizes.len() == 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outer_sum_is_larger_than_its_inputs() {
        let (column, row) = (TensorShape::dense(&[100, 1], 4), TensorShape::dense(&[50], 4));
        assert_eq!(OpClass::Pointwise.result_bound(&[&column, &row]), Some(20_000));
    }
}
