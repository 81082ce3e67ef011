//! Runs the codec on CPU tensors. Python allocates the results, so that PyTorch's meters see them.

use bytemuck::{Pod, PodCastError};
use lowtide_codec::fp8::{
    self, Bf16, Element, F16, Matrix, Rounding, Scaling, ShapeError, Threads,
};
use lowtide_fp8::Strided;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;

use super::rules::{Scheme, layout_of};
use crate::bytes::{Span, lend};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Dtype {
    Byte,
    Float32,
    Bfloat16,
    Float16,
}

const FLOATS: &[Dtype] = &[Dtype::Float32, Dtype::Bfloat16, Dtype::Float16];

/// A matrix on the CPU.
struct HostMatrix<'py> {
    span: Span<'py>,
    layout: Strided,
    dtype: Dtype,
}

impl<'py> HostMatrix<'py> {
    fn new(tensor: &Bound<'py, PyAny>, allowed: &[Dtype]) -> PyResult<Self> {
        let name = tensor.getattr(intern!(tensor.py(), "dtype"))?.to_string();
        let known = match name.as_str() {
            "torch.uint8" => Some((Dtype::Byte, 1)),
            "torch.float32" => Some((Dtype::Float32, 4)),
            "torch.bfloat16" => Some((Dtype::Bfloat16, 2)),
            "torch.float16" => Some((Dtype::Float16, 2)),
            _ => None,
        };
        let Some((dtype, width)) = known.filter(|(dtype, _)| allowed.contains(dtype)) else {
            return Err(PyTypeError::new_err(format!("the FP8 codec cannot use {name} here")));
        };
        let layout = layout_of(tensor)?;
        let elements = layout.extent().ok_or_else(|| failure(ShapeError("elements")))?;
        let bytes = elements.start.saturating_mul(width)..elements.end.saturating_mul(width);
        Ok(HostMatrix { span: Span::new(tensor, bytes)?, layout, dtype })
    }

    /// Scales or weights: a single row or column of neighbours.
    fn factors(tensor: &Bound<'py, PyAny>) -> PyResult<Self> {
        let factors = HostMatrix::new(tensor, &[Dtype::Float32])?;
        let is_compact = factors.layout.is_compact() || factors.layout.transposed().is_compact();
        if is_compact { Ok(factors) } else { Err(failure(ShapeError("scales"))) }
    }
}

fn failure(error: ShapeError) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn oriented(source: Strided, target: Strided, scaling: Scaling) -> PyResult<(Strided, Scaling)> {
    source
        .oriented(target, scaling)
        .ok_or_else(|| PyValueError::new_err("the FP8 codec needs two matrices laid out alike"))
}

fn misaligned(_: PodCastError) -> ShapeError {
    ShapeError("bytes before a tensor's first element")
}

/// An empty slice of bytes is not aligned for anything wider.
fn cast<T: Pod>(bytes: &[u8]) -> Result<&[T], ShapeError> {
    if bytes.is_empty() { Ok(&[]) } else { bytemuck::try_cast_slice(bytes).map_err(misaligned) }
}

fn cast_mut<T: Pod>(bytes: &mut [u8]) -> Result<&mut [T], ShapeError> {
    if bytes.is_empty() {
        Ok(&mut [])
    } else {
        bytemuck::try_cast_slice_mut(bytes).map_err(misaligned)
    }
}

fn matrix<T: Pod>(bytes: Option<&[u8]>, layout: Strided) -> Result<Matrix<'_, T>, ShapeError> {
    Matrix::new(cast(bytes.unwrap_or_default())?, layout.shape, layout.strides[0])
}

/// Evaluates `$work` with `$element` as the type that `$dtype` names.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $work:expr) => {
        match $dtype {
            Dtype::Bfloat16 => {
                type $element = Bf16;
                $work
            }
            Dtype::Float16 => {
                type $element = F16;
                $work
            }
            Dtype::Float32 | Dtype::Byte => {
                type $element = f32;
                $work
            }
        }
    };
}

/// Fills `codes` and `scales` from `source`, with each column first multiplied by its weight.
#[pyfunction]
pub fn quantize(
    source: &Bound<'_, PyAny>,
    weights: Option<&Bound<'_, PyAny>>,
    scheme: &Scheme,
    codes: &Bound<'_, PyAny>,
    scales: &Bound<'_, PyAny>,
    threads: usize,
) -> PyResult<()> {
    let py = source.py();
    let (source, codes) =
        (HostMatrix::new(source, FLOATS)?, HostMatrix::new(codes, &[Dtype::Byte])?);
    let (weights, scales) =
        (weights.map(HostMatrix::factors).transpose()?, HostMatrix::factors(scales)?);
    let (layout, scaling) = oriented(source.layout, codes.layout, scheme.recipe.scaling())?;
    let threads = Threads { count: threads, team: lowtide_hooks::openmp_team() };
    let (dtype, format) = (source.dtype, scheme.format);
    let arguments = [Some(&source.span), weights.as_ref().map(|it| &it.span)];
    lend(py, arguments, [&codes.span, &scales.span], |[source, weights], [codes, scales]| {
        let rounding = Rounding { format, scaling, weights: weights.map(cast).transpose()? };
        with_element!(dtype, T => {
            let source = matrix::<<T as Element>::Bits>(source, layout)?;
            fp8::quantize::<T>(source, rounding, threads, codes, cast_mut(scales)?)
        })
    })?
    .map_err(failure)
}

/// Fills `target` with the values of `codes` times `scales`, which has one entry, or one a row.
#[pyfunction]
pub fn dequantize(
    codes: &Bound<'_, PyAny>,
    scales: &Bound<'_, PyAny>,
    scheme: &Scheme,
    target: &Bound<'_, PyAny>,
    threads: usize,
) -> PyResult<()> {
    let py = codes.py();
    let (codes, target) =
        (HostMatrix::new(codes, &[Dtype::Byte])?, HostMatrix::new(target, FLOATS)?);
    let scales = HostMatrix::factors(scales)?;
    let scaling = if scales.layout.shape == [1, 1] { Scaling::Tensor } else { Scaling::Rows };
    let (layout, scaling) = oriented(codes.layout, target.layout, scaling)?;
    let threads = Threads { count: threads, team: lowtide_hooks::openmp_team() };
    let (dtype, format) = (target.dtype, scheme.format);
    let arguments = [Some(&codes.span), Some(&scales.span)];
    lend(py, arguments, [&target.span], |[codes, scales], [target]| {
        lowtide_hooks::prefer_huge_pages(target);
        let (codes, scales) = (matrix(codes, layout)?, cast(scales.unwrap_or_default())?);
        with_element!(dtype, T => {
            fp8::dequantize::<T>(codes, format, scaling, scales, threads, cast_mut(target)?)
        })
    })?
    .map_err(failure)
}
