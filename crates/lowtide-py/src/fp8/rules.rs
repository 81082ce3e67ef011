//! Recipes, engines and layouts, as the Python kernels ask about them.

use std::ops::Range;

use lowtide_codec::fp8::{Format, Scaling};
use lowtide_fp8::{ConvertError, Engine, Hardware, Product, Recipe, Strided};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PySlice;

pub fn refusal(error: ConvertError) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// How one operand of a recipe is rounded.
#[pyclass(module = "lowtide._native.fp8", frozen)]
pub struct Scheme {
    pub recipe: Recipe,
    pub format: Format,
}

#[pymethods]
impl Scheme {
    #[new]
    fn new(recipe: &str, is_gradient: bool) -> PyResult<Self> {
        let recipe: Recipe = recipe.parse().map_err(refusal)?;
        let format = if is_gradient { recipe.gradient_format() } else { Recipe::FORWARD_FORMAT };
        Ok(Scheme { recipe, format })
    }

    #[getter]
    fn by_rows(&self) -> bool {
        self.recipe.scaling() == Scaling::Rows
    }

    /// The name of PyTorch's dtype.
    #[getter]
    fn dtype(&self) -> &'static str {
        match self.format {
            Format::E4M3 => "float8_e4m3fn",
            Format::E5M2 => "float8_e5m2",
        }
    }

    #[getter]
    fn largest(&self) -> f32 {
        self.format.largest()
    }

    #[getter]
    fn least_peak(&self) -> f32 {
        self.format.least_peak()
    }

    /// The value of each code.
    fn values(&self) -> Vec<f32> {
        (0..=u8::MAX).map(|code| self.format.decode(code)).collect()
    }

    fn upper_bounds(&self) -> Vec<f32> {
        self.format.upper_bounds()
    }

    fn fuses_scales(&self, into_bfloat16: bool) -> bool {
        Engine::fuses_scales(self.recipe, into_bfloat16)
    }
}

#[pyclass(module = "lowtide._native.fp8", name = "Engine", frozen)]
pub struct PyEngine(pub Engine);

type Slice<'py> = Bound<'py, PySlice>;

#[pymethods]
impl PyEngine {
    #[new]
    fn new(kind: &str, capability: Option<(u32, u32)>) -> Self {
        PyEngine(Engine::of(Hardware { kind, capability }))
    }

    #[getter]
    fn name(&self) -> &'static str {
        match self.0 {
            Engine::Scaled => "scaled",
            Engine::Half => "half",
            Engine::Host => "host",
            Engine::Table => "table",
        }
    }

    /// The rows and columns of each tile of a product, and the stretches that add up to it.
    fn tiles<'py>(
        &self,
        py: Python<'py>,
        shape: (usize, usize, usize),
        threads: usize,
    ) -> PyResult<Vec<(Slice<'py>, Slice<'py>, Vec<Slice<'py>>)>> {
        let slice = |it: Range<usize>| crate::tensors::slice_of(py, it);
        let (rows, columns, depth) = shape;
        let tiles = Product { rows, columns, depth }.tiles(self.0.tile_side(threads)).into_iter();
        tiles
            .map(|it| {
                let depths = it.depths.into_iter().map(slice).collect::<PyResult<_>>()?;
                Ok((slice(it.rows)?, slice(it.columns)?, depths))
            })
            .collect()
    }
}

/// The columns and the depth that the scaled matmul is given for these.
#[pyfunction]
pub fn padded(columns: usize, depth: usize) -> (usize, usize) {
    let product = Product { rows: 0, columns, depth }.padded();
    (product.columns, product.depth)
}

#[pyfunction]
pub fn suits_scaled_matmul(codes: &Bound<'_, PyAny>, shape: [usize; 2]) -> PyResult<bool> {
    Ok(layout_of(codes)?.suits_scaled_matmul(shape))
}

pub fn layout_of(matrix: &Bound<'_, PyAny>) -> PyResult<Strided> {
    let py = matrix.py();
    Ok(Strided {
        shape: matrix.getattr(intern!(py, "shape"))?.extract()?,
        strides: matrix.call_method0(intern!(py, "stride"))?.extract()?,
        offset: matrix.call_method0(intern!(py, "storage_offset"))?.extract()?,
    })
}
