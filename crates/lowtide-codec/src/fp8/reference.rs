//! The codec written the slow and obvious way, one element at a time. It shares no arithmetic
//! with the vector code, which the tests hold to it.

use super::{Format, Rounding, Scaling};

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;

/// The value that a code without a sign would have if none were set aside for infinity and NaN.
fn unbounded(format: Format, code: u8) -> f64 {
    let (steps, bias) = match format {
        Format::E4M3 => (8, 7),
        Format::E5M2 => (4, 15),
    };
    let (exponent, fraction) = (i32::from(code / steps), f64::from(code % steps));
    let significand = fraction / f64::from(steps) + if exponent == 0 { 0.0 } else { 1.0 };
    significand * 2_f64.powi(exponent.max(1) - bias)
}

/// The exact value of a code.
pub fn decode(format: Format, code: u8) -> f32 {
    let magnitude = match (format, code & !SIGN) {
        (Format::E4M3, NAN) | (Format::E5M2, 0x7d..) => f32::NAN,
        (Format::E5M2, 0x7c) => f32::INFINITY,
        (_, code) => unbounded(format, code) as f32,
    };
    if code & SIGN == 0 { magnitude } else { -magnitude }
}

/// The nearest code, ties to even, found by walking up the codes.
pub fn encode(format: Format, value: f32) -> u8 {
    let magnitude = f64::from(value.abs());
    let stops_at = |&code: &u8| {
        let tie = (unbounded(format, code) + unbounded(format, code + 1)) / 2.0;
        let is_nearest = magnitude < tie || (magnitude == tie && code.is_multiple_of(2));
        is_nearest || decode(format, code).is_infinite()
    };
    let code = (0..NAN).find(stops_at).filter(|_| !value.is_nan()).unwrap_or(NAN);
    code | if value.is_sign_negative() { SIGN } else { 0 }
}

/// The codes and scales of a matrix whose rows have `columns` elements, and follow each other.
pub fn quantize(values: &[f32], columns: usize, rounding: Rounding<'_>) -> (Vec<u8>, Vec<f32>) {
    // Which scale an element has, and its place among those that share it.
    let place = |index: usize| match rounding.scaling {
        Scaling::Tensor => (0, index),
        Scaling::Rows => (index / columns, index % columns),
        Scaling::Columns => (index % columns, index / columns),
    };
    let weighted = |index: usize| {
        values[index] * rounding.weights.map_or(1.0, |weights| weights[place(index).1])
    };
    let mut peaks = vec![0.0_f32; rounding.scaling.count(values.len() / columns, columns)];
    for index in 0..values.len() {
        let (peak, magnitude) = (&mut peaks[place(index).0], weighted(index).abs());
        if magnitude > *peak || magnitude.is_nan() {
            *peak = magnitude;
        }
    }
    let format = rounding.format;
    let code = |index| encode(format, weighted(index) * format.multiplier(peaks[place(index).0]));
    let scales = peaks.iter().map(|&peak| format.multiplier(peak).recip());
    ((0..values.len()).map(code).collect(), scales.collect())
}
