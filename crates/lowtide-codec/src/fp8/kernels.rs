//! The loops over one row. They are written so that the compiler vectorises them on any processor.
//! Where `avx2.rs` can run, they do only the few elements that it leaves.

use multiversion::multiversion;

#[cfg(target_arch = "x86_64")]
use super::avx2::Avx2;
use super::float::{Element, rank};
use super::format::Format;

/// One number for a whole row, or one for each of its elements.
pub(super) trait Factor: Copy {
    /// Cut to the row's length, which lets the compiler drop the bounds checks.
    fn cut(self, len: usize) -> Self;
    fn at(self, index: usize) -> f32;
    #[cfg(target_arch = "x86_64")]
    fn eight(self, first: usize) -> [f32; 8];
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

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn eight(self, _: usize) -> [f32; 8] {
        [self; 8]
    }
}

/// No factor, and so no multiplication.
#[derive(Clone, Copy)]
pub(super) struct One;

impl Factor for One {
    #[inline(always)]
    fn cut(self, _: usize) -> One {
        self
    }

    #[inline(always)]
    fn at(self, _: usize) -> f32 {
        1.0
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn eight(self, _: usize) -> [f32; 8] {
        [1.0; 8]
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

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn eight(self, first: usize) -> [f32; 8] {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&self[first..first + 8]))
    }
}

/// `$fast` with `$avx2` bound, if this processor has it; otherwise nothing has been done.
macro_rules! head_start {
    ($avx2:ident => $fast:expr) => {{
        #[cfg(target_arch = "x86_64")]
        let done = Avx2::detect().map(|$avx2| $fast).unwrap_or_default();
        #[cfg(not(target_arch = "x86_64"))]
        let done = Default::default();
        done
    }};
}

/// The highest [`rank`] among the weighted elements.
pub(super) fn peak<T: Element, W: Factor>(row: &[T::Bits], weights: W) -> u32 {
    let weights = weights.cut(row.len());
    let (done, peak): (usize, u32) = head_start!(avx2 => avx2.peak::<T>(row, weights));
    (done..row.len()).fold(peak, |peak, it| peak.max(rank(T::widen(row[it]) * weights.at(it))))
}

/// Raises the [`rank`] of each column's peak to that of this row's element.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn raise_peaks<T: Element>(row: &[T::Bits], weight: f32, peaks: &mut [u32]) {
    for (peak, &element) in peaks.iter_mut().zip(row) {
        *peak = (*peak).max(rank(T::widen(element) * weight));
    }
}

pub(super) fn encode<T: Element, W: Factor, M: Factor>(
    row: &[T::Bits],
    weights: W,
    multipliers: M,
    format: Format,
    codes: &mut [u8],
) {
    let (len, layout) = (row.len(), format.layout());
    let (weights, multipliers, codes) = (weights.cut(len), multipliers.cut(len), &mut codes[..len]);
    let done: usize =
        head_start!(avx2 => avx2.encode::<T>(row, (weights, multipliers), format, codes));
    for index in done..len {
        let scaled = T::widen(row[index]) * weights.at(index) * multipliers.at(index);
        codes[index] = layout.encode(scaled) as u8;
    }
}

pub(super) fn decode<T: Element, S: Factor>(
    codes: &[u8],
    scales: S,
    format: Format,
    row: &mut [T::Bits],
) {
    let (len, layout) = (codes.len(), format.layout());
    let (scales, row) = (scales.cut(len), &mut row[..len]);
    let done: usize = head_start!(avx2 => avx2.decode::<T>(codes, scales, format, row));
    for index in done..len {
        row[index] = T::narrow(layout.decode(codes[index].into()) * scales.at(index));
    }
}
