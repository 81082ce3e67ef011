//! The two FP8 formats, and how a scale is chosen.

use super::float::Narrow;

/// An 8-bit float, as in the Open Compute Project's specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Three mantissa bits, values up to 448 and no infinity: PyTorch's `float8_e4m3fn`.
    E4M3,
    /// Two mantissa bits and values up to 57,344: PyTorch's `float8_e5m2`.
    E5M2,
}

impl Format {
    #[inline(always)]
    pub(super) fn layout(self) -> Narrow {
        match self {
            Format::E4M3 => Narrow { bits: 8, mantissa_bits: 3, bias: 7, overflow: 0x7f },
            Format::E5M2 => Narrow { bits: 8, mantissa_bits: 2, bias: 15, overflow: 0x7c },
        }
    }

    /// The nearest code, ties to even. What is too large becomes infinity, or NaN in E4M3.
    pub fn encode(self, value: f32) -> u8 {
        self.layout().encode(value) as u8
    }

    /// The exact value of a code.
    pub fn decode(self, code: u8) -> f32 {
        self.layout().decode(code.into())
    }

    /// The largest finite value.
    pub fn largest(self) -> f32 {
        self.layout().decode(self.layout().overflow - 1)
    }

    /// Smaller peaks, zero among them, count as this one. That keeps every scale a normal number.
    pub fn least_peak(self) -> f32 {
        self.largest() * f32::MIN_POSITIVE
    }

    /// What takes the magnitude `peak` to the largest value. The scale is its reciprocal.
    pub fn multiplier(self, peak: f32) -> f32 {
        self.largest() / if peak < self.least_peak() { self.least_peak() } else { peak }
    }

    /// For each finite code without a sign, the largest magnitude that rounds to it. A device
    /// with no FP8 type encodes by searching this list.
    pub fn upper_bounds(self) -> Vec<f32> {
        let bound = |code: u8| {
            let value = self.decode(code);
            let next = self.decode(code + 1);
            let step = if next.is_finite() { next - value } else { value - self.decode(code - 1) };
            let tie = value + step / 2.0;
            if code.is_multiple_of(2) { tie } else { tie.next_down() }
        };
        (0..self.layout().overflow as u8).map(bound).collect()
    }
}
