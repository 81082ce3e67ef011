//! The loops over one row. Each is compiled for several instruction sets, and picks at run time.

use multiversion::multiversion;

use super::float::{Element, rank};
use super::format::Format;

/// One number for a whole row, or one for each of its elements.
pub(super) trait Factor: Copy {
    /// Cut to the row's length, which lets the compiler drop the bounds checks.
    fn cut(self, len: usize) -> Self;
    fn at(self, index: usize) -> f32;
}

impl Factor for f32 {
    #[inline(always)]
    fn cut(self, _: usize) -> f32 {
        self
    }

    #[inline(always)]
    fn at(self, _: usize) -> f32 {
        self
    }
}

impl Factor for &[f32] {
    #[inline(always)]
    fn cut(self, len: usize) -> Self {
        &self[..len]
    }

    #[inline(always)]
    fn at(self, index: usize) -> f32 {
        self[index]
    }
}

/// The highest [`rank`] among the weighted elements.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2", "x86_64+sse4.1"))]
pub(super) fn peak<T: Element, W: Factor>(row: &[T::Bits], weights: W) -> u32 {
    let weights = weights.cut(row.len());
    (0..row.len()).fold(0, |peak, index| peak.max(rank(T::widen(row[index]) * weights.at(index))))
}

/// Raises the [`rank`] of each column's peak to that of this row's element.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2", "x86_64+sse4.1"))]
pub(super) fn raise_peaks<T: Element>(row: &[T::Bits], weight: f32, peaks: &mut [u32]) {
    for (peak, &element) in peaks.iter_mut().zip(row) {
        *peak = (*peak).max(rank(T::widen(element) * weight));
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2", "x86_64+sse4.1"))]
pub(super) fn encode<T: Element, W: Factor, M: Factor>(
    row: &[T::Bits],
    weights: W,
    multipliers: M,
    format: Format,
    codes: &mut [u8],
) {
    let len = row.len();
    let (weights, multipliers, codes) = (weights.cut(len), multipliers.cut(len), &mut codes[..len]);
    let scaled = |index: usize| T::widen(row[index]) * weights.at(index) * multipliers.at(index);
    // A loop for each format, so that its shifts and masks are constants.
    match format {
        Format::E4M3 => {
            (0..len).for_each(|it| codes[it] = Format::E4M3.layout().encode(scaled(it)) as u8);
        }
        Format::E5M2 => {
            (0..len).for_each(|it| codes[it] = Format::E5M2.layout().encode(scaled(it)) as u8);
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2", "x86_64+sse4.1"))]
pub(super) fn decode<T: Element, S: Factor>(
    codes: &[u8],
    scales: S,
    format: Format,
    row: &mut [T::Bits],
) {
    let len = codes.len();
    let (scales, row) = (scales.cut(len), &mut row[..len]);
    let mut store = |index: usize, value: f32| row[index] = T::narrow(value * scales.at(index));
    match format {
        Format::E4M3 => {
            (0..len).for_each(|it| store(it, Format::E4M3.layout().decode(codes[it].into())));
        }
        Format::E5M2 => {
            (0..len).for_each(|it| store(it, Format::E5M2.layout().decode(codes[it].into())));
        }
    }
}
