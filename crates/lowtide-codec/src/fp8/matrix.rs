//! Whole matrices: which elements share a scale, and how the rows are shared among threads.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::float::Element;
use super::format::Format;
use super::kernels::{self, One};
use super::threads::Threads;

/// Rows of neighbouring elements, a fixed distance apart. They may overlap or coincide.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a, Bits> {
    data: &'a [Bits],
    rows: usize,
    columns: usize,
    pitch: usize,
}

/// Which elements share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// All of them.
    Tensor,
    /// Those of a row.
    Rows,
    /// Those of a column.
    Columns,
}

/// How to round a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Rounding<'a> {
    /// The format of the codes.
    pub format: Format,
    /// Which elements share a scale.
    pub scaling: Scaling,
    /// Applied first, one for each place in a row or column that has a scale of its own.
    pub weights: Option<&'a [f32]>,
}

/// The named buffer does not have the size that the matrix calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShapeError(pub &'static str);

impl fmt::Display for ShapeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the FP8 codec was given the wrong number of {}", self.0)
    }
}

impl std::error::Error for ShapeError {}

fn require(holds: bool, buffer: &'static str) -> Result<(), ShapeError> {
    if holds { Ok(()) } else { Err(ShapeError(buffer)) }
}

impl Scaling {
    /// How many scales a matrix has.
    pub fn count(self, rows: usize, columns: usize) -> usize {
        match self {
            Scaling::Tensor => 1,
            Scaling::Rows => rows,
            Scaling::Columns => columns,
        }
    }

    /// The same elements, in the transposed matrix.
    pub fn transposed(self) -> Scaling {
        match self {
            Scaling::Tensor => Scaling::Tensor,
            Scaling::Rows => Scaling::Columns,
            Scaling::Columns => Scaling::Rows,
        }
    }
}

impl<'a, Bits> Matrix<'a, Bits> {
    /// Row `r` begins at `data[r * pitch]`.
    pub fn new(
        data: &'a [Bits],
        [rows, columns]: [usize; 2],
        pitch: usize,
    ) -> Result<Self, ShapeError> {
        let pitch = if columns == 0 { 0 } else { pitch };
        let end = rows.saturating_sub(1).saturating_mul(pitch).saturating_add(columns);
        require(rows == 0 || end <= data.len(), "elements")?;
        Ok(Matrix { data, rows, columns, pitch })
    }

    fn len(&self) -> usize {
        self.rows.saturating_mul(self.columns)
    }

    fn row(&self, index: usize) -> &'a [Bits] {
        &self.data[index * self.pitch..][..self.columns]
    }

    /// The elements of `rows`, in equal runs: just one, if no gap lies between the rows.
    fn runs(&self, rows: Range<usize>) -> impl Iterator<Item = &'a [Bits]> + '_ {
        let height = if self.pitch == self.columns { rows.len().max(1) } else { 1 };
        rows.step_by(height).map(move |row| &self.data[row * self.pitch..][..height * self.columns])
    }

    /// The rows in each thread's band.
    fn band_rows(&self, threads: Threads) -> usize {
        self.rows.div_ceil(threads.for_elements(self.len())).max(1)
    }

    fn bands(&self, threads: Threads) -> impl Iterator<Item = Range<usize>> + Send + use<Bits> {
        let (rows, height) = (self.rows, self.band_rows(threads));
        (0..rows).step_by(height).map(move |first| first..rows.min(first + height))
    }

    /// Each band with its part of a compact matrix of the same shape.
    fn bands_with<'b, Out: Send>(
        &self,
        threads: Threads,
        target: &'b mut [Out],
    ) -> Vec<(Range<usize>, &'b mut [Out])> {
        let parts = target.chunks_mut(self.band_rows(threads) * self.columns);
        self.bands(threads).zip(parts).collect()
    }
}

/// Finds the peaks, scales and casts, with no temporary of the matrix's size. `codes` is compact.
pub fn quantize<T: Element>(
    source: Matrix<'_, T::Bits>,
    rounding: Rounding<'_>,
    threads: Threads,
    codes: &mut [u8],
    scales: &mut [f32],
) -> Result<(), ShapeError> {
    let Rounding { format, scaling, weights } = rounding;
    let places = scaling.transposed().count(source.rows, source.columns);
    require(codes.len() == source.len(), "codes")?;
    require(scales.len() == scaling.count(source.rows, source.columns), "scales")?;
    require(weights.is_none_or(|it| scaling != Scaling::Tensor && it.len() == places), "weights")?;
    match scaling {
        _ if codes.is_empty() => scales.fill(format.multiplier(0.0).recip()),
        Scaling::Tensor => scales[0] = quantize_whole::<T>(source, format, threads, codes),
        Scaling::Rows => quantize_rows::<T>(source, rounding, threads, codes, scales),
        Scaling::Columns => quantize_columns::<T>(source, rounding, threads, codes, scales),
    }
    Ok(())
}

/// A row is still in the cache when it is cast, so memory is read once.
fn quantize_rows<T: Element>(
    source: Matrix<'_, T::Bits>,
    Rounding { format, weights, .. }: Rounding<'_>,
    threads: Threads,
    codes: &mut [u8],
    scales: &mut [f32],
) {
    fn one_row<T: Element>(
        row: &[T::Bits],
        weights: impl kernels::Factor,
        format: Format,
        codes: &mut [u8],
    ) -> f32 {
        let multiplier = format.multiplier(f32::from_bits(kernels::peak::<T, _>(row, weights)));
        kernels::encode::<T, _, _>(row, weights, multiplier, format, codes);
        multiplier.recip()
    }
    let bands = source.bands_with(threads, codes).into_iter();
    let jobs = bands.zip(scales.chunks_mut(source.band_rows(threads))).collect();
    threads.run(jobs, |((rows, codes), scales)| {
        for ((row, codes), scale) in rows.zip(codes.chunks_mut(source.columns)).zip(scales) {
            *scale = match weights {
                Some(weights) => one_row::<T>(source.row(row), weights, format, codes),
                None => one_row::<T>(source.row(row), One, format, codes),
            };
        }
    });
}

/// One pass for the peak, and another for the cast. Returns the scale.
fn quantize_whole<T: Element>(
    source: Matrix<'_, T::Bits>,
    format: Format,
    threads: Threads,
    codes: &mut [u8],
) -> f32 {
    let peak = AtomicU32::new(0);
    threads.run(source.bands(threads).collect(), |rows| {
        let highest = source.runs(rows).map(|run| kernels::peak::<T, _>(run, One)).max();
        peak.fetch_max(highest.unwrap_or(0), Relaxed);
    });
    let multiplier = format.multiplier(f32::from_bits(peak.into_inner()));
    threads.run(source.bands_with(threads, codes), |(rows, codes)| {
        for (index, run) in source.runs(rows).enumerate() {
            let codes = &mut codes[index * run.len()..];
            kernels::encode::<T, _, _>(run, One, multiplier, format, codes);
        }
    });
    multiplier.recip()
}

fn quantize_columns<T: Element>(
    source: Matrix<'_, T::Bits>,
    Rounding { format, weights, .. }: Rounding<'_>,
    threads: Threads,
    codes: &mut [u8],
    scales: &mut [f32],
) {
    let weight = |row: usize| weights.map_or(1.0, |weights| weights[row]);
    let mut peaks = vec![vec![0; source.columns]; source.bands(threads).count()];
    threads.run(source.bands(threads).zip(&mut peaks).collect(), |(rows, peaks)| {
        rows.for_each(|row| kernels::raise_peaks::<T>(source.row(row), weight(row), peaks));
    });
    let peak = |index: usize| peaks.iter().map(|band| band[index]).fold(0, u32::max);
    let multipliers: Vec<_> =
        (0..source.columns).map(|index| format.multiplier(f32::from_bits(peak(index)))).collect();
    threads.run(source.bands_with(threads, codes), |(rows, codes)| {
        for (row, codes) in rows.zip(codes.chunks_mut(source.columns)) {
            kernels::encode::<T, _, _>(
                source.row(row),
                weight(row),
                &multipliers[..],
                format,
                codes,
            );
        }
    });
    scales.iter_mut().zip(multipliers).for_each(|(scale, multiplier)| *scale = multiplier.recip());
}

/// Fills the compact `target` with each code's value times its scale.
pub fn dequantize<T: Element>(
    codes: Matrix<'_, u8>,
    format: Format,
    scaling: Scaling,
    scales: &[f32],
    threads: Threads,
    target: &mut [T::Bits],
) -> Result<(), ShapeError> {
    require(target.len() == codes.len(), "elements")?;
    require(scales.len() == scaling.count(codes.rows, codes.columns), "scales")?;
    if target.is_empty() {
        return Ok(());
    }
    threads.run(codes.bands_with(threads, target), |(rows, target)| {
        for (index, target) in rows.zip(target.chunks_mut(codes.columns)) {
            let row = codes.row(index);
            match scaling {
                Scaling::Tensor => kernels::decode::<T, _>(row, scales[0], format, target),
                Scaling::Rows => kernels::decode::<T, _>(row, scales[index], format, target),
                Scaling::Columns => kernels::decode::<T, _>(row, scales, format, target),
            }
        }
    });
    Ok(())
}
