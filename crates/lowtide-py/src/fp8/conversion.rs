//! Reads Python's descriptions of linear layers, and hands back the account.

use lowtide_fp8::{Account, Layer, Obstacle, Options, Outcome, Weight};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::rules::{PyEngine, Scheme, refusal};

/// Mirrors `Description` in `lowtide._torch.fp8_layers`.
#[derive(FromPyObject)]
pub struct LayerDescription {
    name: String,
    in_features: usize,
    out_features: usize,
    picked: Option<bool>,
    obstacle: Option<(String, String)>,
    weight: Option<(String, String, Py<PyEngine>, bool, usize)>,
}

impl LayerDescription {
    fn into_layer(self) -> PyResult<Layer> {
        let LayerDescription { name, in_features, out_features, picked, obstacle, weight } = self;
        let weight = match (obstacle, weight) {
            (None, Some((dtype, device, engine, is_frozen, storage))) => {
                Ok(Weight { dtype, device, engine: engine.get().0, is_frozen, storage })
            }
            (obstacle, _) => Err(read_obstacle(obstacle.unwrap_or_default())?),
        };
        Ok(Layer { name, in_features, out_features, picked, weight })
    }
}

fn read_obstacle((kind, detail): (String, String)) -> PyResult<Obstacle> {
    Ok(match kind.as_str() {
        "converted" => Obstacle::Converted(detail.parse().map_err(refusal)?),
        "own forward" => Obstacle::OwnForward(detail),
        "bypassed" => Obstacle::Bypassed(detail),
        "lazy" => Obstacle::Lazy,
        "parametrized" => Obstacle::Parametrized,
        "subclass" => Obstacle::Subclass(detail),
        _ => return Err(PyValueError::new_err(format!("{kind:?} is not an obstacle"))),
    })
}

/// What `lowtide.fp8.convert` did. It prints as a table.
#[pyclass(module = "lowtide._native.fp8", frozen)]
pub struct Conversion(Account);

impl Conversion {
    fn names(&self, wanted: impl Fn(&Outcome) -> bool) -> Vec<&str> {
        let layers = self.0.layers.iter().filter(|(_, outcome)| wanted(outcome));
        layers.map(|(layer, _)| layer.name.as_str()).collect()
    }
}

#[pymethods]
impl Conversion {
    /// The names of the layers that now multiply in FP8.
    #[getter]
    fn converted(&self) -> Vec<&str> {
        self.names(|outcome| outcome.skip().is_none())
    }

    /// The names of those among them whose frozen weight is stored as FP8.
    #[getter]
    fn stored(&self) -> Vec<&str> {
        self.names(|outcome| *outcome == Outcome::Stored)
    }

    /// For each other linear layer, why it was left as it was.
    #[getter]
    fn skipped<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let layers = self.0.layers.iter();
        let reasons =
            layers.filter_map(|(it, outcome)| Some((&it.name, outcome.skip()?.to_string())));
        reasons.into_py_dict(py)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

#[pyfunction]
pub fn select(
    layers: Vec<LayerDescription>,
    storages: Vec<usize>,
    scheme: &Scheme,
    store_frozen: bool,
) -> PyResult<Conversion> {
    let layers = layers.into_iter().map(LayerDescription::into_layer).collect::<PyResult<_>>()?;
    let options = Options { recipe: scheme.recipe, store_frozen };
    lowtide_fp8::select(layers, &storages, options).map(Conversion).map_err(refusal)
}
