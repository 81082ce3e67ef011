//! Conversions between `f32` and narrower floats. They have no branches, so loops over them
//! vectorise, and they use no subnormal `f32`, which is slow and which PyTorch can be told to flush.

use bytemuck::Pod;

const MANTISSA_BITS: u32 = 23;
const BIAS: u32 = 127;
const MAGNITUDE: u32 = u32::MAX >> 1;
const INFINITY: u32 = f32::INFINITY.to_bits();
const QUIET_NAN: u32 = INFINITY | 1 << (MANTISSA_BITS - 1);

/// The bit layout of a float whose exponent has fewer bits than that of `f32`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Narrow {
    pub bits: u32,
    pub mantissa_bits: u32,
    pub bias: u32,
    /// The code after that of the largest finite value: infinity if there is one, or else NaN.
    pub overflow: u32,
}

impl Narrow {
    const HALF: Narrow = Narrow { bits: 16, mantissa_bits: 10, bias: 15, overflow: 0x7c00 };

    /// All bits but the sign, which is NaN in every layout.
    #[inline(always)]
    fn nan(self) -> u32 {
        (1 << (self.bits - 1)) - 1
    }

    #[inline(always)]
    pub fn dropped_bits(self) -> u32 {
        MANTISSA_BITS - self.mantissa_bits
    }

    /// The bits of the least normal value, as an `f32`.
    #[inline(always)]
    pub fn least_normal(self) -> u32 {
        (BIAS + 1 - self.bias) << MANTISSA_BITS
    }

    /// The nearest code, ties to even. What is too large becomes [`Narrow::overflow`].
    #[inline(always)]
    pub fn encode(self, value: f32) -> u32 {
        let magnitude = value.to_bits() & MAGNITUDE;
        // Far out of range, yet small enough that nothing below overflows.
        let bounded = magnitude.min((BIAS + 32) << MANTISSA_BITS);
        let binade = (bounded & INFINITY).max(self.least_normal());
        // One unit in the last place of this number is one step of the narrow format, so the
        // addition rounds, and leaves the count of steps in the low bits.
        let pivot = binade + (self.dropped_bits() << MANTISSA_BITS);
        let steps = (f32::from_bits(bounded) + f32::from_bits(pivot)).to_bits() - pivot;
        let code = steps + ((binade - self.least_normal()) >> self.dropped_bits());
        let code = if magnitude > INFINITY { self.nan() } else { code.min(self.overflow) };
        code | (value.to_bits() >> 31) << (self.bits - 1)
    }

    /// The exact value of a code.
    #[inline(always)]
    pub fn decode(self, code: u32) -> f32 {
        let magnitude = code & self.nan();
        let step = f32::from_bits(self.least_normal() - (self.mantissa_bits << MANTISSA_BITS));
        let bits = if magnitude < 1 << self.mantissa_bits {
            (magnitude as i32 as f32 * step).to_bits()
        } else {
            (magnitude << self.dropped_bits()) + ((BIAS - self.bias) << MANTISSA_BITS)
        };
        let last_infinite = self.overflow.min(self.nan() - 1);
        let bits = if magnitude >= self.overflow { INFINITY } else { bits };
        let bits = if magnitude > last_infinite { QUIET_NAN } else { bits };
        f32::from_bits(bits | (code >> (self.bits - 1)) << 31)
    }
}

/// Tells the types of [`Element`] apart, for instructions that load and store just one.
pub enum Storage {
    /// `f32`.
    Single,
    /// [`F16`].
    Half,
    /// [`Bf16`].
    Brain,
}

/// A float type that tensors are made of.
pub trait Element {
    /// What holds one in memory.
    type Bits: Pod + Send + Sync;
    /// Which it is.
    const STORAGE: Storage;

    /// The exact value.
    fn widen(bits: Self::Bits) -> f32;

    /// The nearest value, ties to even.
    fn narrow(value: f32) -> Self::Bits;
}

impl Element for f32 {
    type Bits = f32;
    const STORAGE: Storage = Storage::Single;

    #[inline(always)]
    fn widen(bits: f32) -> f32 {
        bits
    }

    #[inline(always)]
    fn narrow(value: f32) -> f32 {
        value
    }
}

/// `bfloat16`: the upper half of an `f32`.
pub enum Bf16 {}

impl Element for Bf16 {
    type Bits = u16;
    const STORAGE: Storage = Storage::Brain;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        let bits = if value.is_nan() { QUIET_NAN } else { value.to_bits() };
        ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16
    }
}

/// IEEE half precision.
pub enum F16 {}

impl Element for F16 {
    type Bits = u16;
    const STORAGE: Storage = Storage::Half;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        Narrow::HALF.decode(bits.into())
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        Narrow::HALF.encode(value) as u16
    }
}

/// Orders values by magnitude, with NaN above infinity. A float maximum would lose the NaN.
#[inline(always)]
pub(super) fn rank(value: f32) -> u32 {
    value.to_bits() & MAGNITUDE
}
