//! Custom autograd Functions: their place in the graph, and the check of their formulas.

use lowtide_audit::formula;
use lowtide_audit::{Array, COMPILED, Dtype, Tensor, Unchecked, Verdict};
use lowtide_ops::AuditRule;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use super::auditor::Auditor;
use super::tensor::PyTensor;
use super::tools::{attempt, dtype_of, hidden, uncounted};
use crate::operators::Operators;

/// Drives a `lowtide._audit.probe.Probe`.
struct Probe<'a, 'py>(&'a Bound<'py, PyAny>);

/// `None` unless every tensor in the list can be read, and has no lazy conjugation or negation.
pub fn hold<'py>(tensors: &Bound<'py, PyAny>) -> PyResult<Option<Vec<PyTensor<'py>>>> {
    let plain =
        |tensor| Ok(PyTensor::of(&tensor)?.filter(|it| !it.spec.is_conj && !it.spec.is_neg));
    hidden(tensors.py(), || tensors.try_iter()?.map(|tensor| plain(tensor?)).collect())
}

pub fn copy(tensors: &[PyTensor<'_>]) -> PyResult<Vec<Array>> {
    tensors.iter().map(PyTensor::to_array).collect()
}

impl<'py> Probe<'_, 'py> {
    fn tensors<'a>(
        &self,
        arrays: impl Iterator<Item = &'a Array>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let py = self.0.py();
        let place =
            |it: &Array| PyTensor::new(py, it.spec().unshared(), it.view()).map(|it| it.tensor);
        hidden(py, || arrays.map(place).collect())
    }

    fn call(
        &self,
        method: &str,
        args: PyResult<impl PyCallArgs<'py>>,
    ) -> PyResult<Option<Vec<Array>>> {
        let py = self.0.py();
        let results = args.and_then(|args| uncounted(|| self.0.call_method1(method, args)));
        let Some(results) = attempt(py, results)? else { return Ok(None) };
        hold(&results)?.as_deref().map(copy).transpose()
    }
}

impl formula::Function for Probe<'_, '_> {
    type Error = PyErr;

    fn forward(&mut self, inputs: &[&Array]) -> PyResult<Option<Vec<Array>>> {
        self.call("forward", self.tensors(inputs.iter().copied()).map(|inputs| (inputs,)))
    }

    fn backward(&mut self, inputs: &[&Array], gradients: &[Array]) -> PyResult<Option<Vec<Array>>> {
        let inputs = self.tensors(inputs.iter().copied());
        self.call("backward", inputs.and_then(|it| Ok((it, self.tensors(gradients.iter())?))))
    }

    fn take_precision(&mut self) -> PyResult<Dtype> {
        Ok(dtype_of(&self.0.call_method0("take_precision")?)?.unwrap_or(Dtype::Bf16))
    }
}

pub fn enter(auditor: &Auditor, name: &str, probe: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = probe.py();
    let site = hidden(py, || auditor.state(py).claim_node(py, name))?;
    if probe.is_none() || !auditor.state(py).audit.covers(name) {
        return Ok(());
    }
    let Some(inputs) = hold(&probe.getattr("inputs")?)? else {
        auditor.state(py).audit.skip(name, Unchecked::NoReference);
        return Ok(());
    };
    let specs: Vec<_> = inputs.iter().map(|input| input.spec.clone()).collect();
    let switches: String = probe.getattr("switches")?.extract()?;
    if auditor.state(py).audit.wants_formula(&site, &specs, &switches) {
        let found = copy(&inputs).and_then(|inputs| formula::check(&mut Probe(probe), &inputs));
        let found = attempt(py, found)?.unwrap_or(Verdict::Unsure);
        let positions: Vec<usize> = probe.getattr("positions")?.extract()?;
        auditor.state(py).audit.conclude_formula(&site, found, specs, &positions);
    }
    Ok(())
}

pub fn enter_compiled(auditor: &Auditor, py: Python<'_>) -> PyResult<()> {
    hidden(py, || {
        let mut state = auditor.state(py);
        let site = state.claim_node(py, COMPILED)?;
        state.watch.enter_compiled(site);
        Ok(())
    })
}

/// Whether an op communicates, whether it imports host data, and the parameters that it writes to.
#[pyfunction]
pub fn effects(func: &Bound<'_, PyAny>) -> PyResult<(bool, bool, Vec<String>)> {
    let op = Operators::default().get(func)?;
    let rule = AuditRule::of(&op.name, &op.argument_names, &op.rule);
    let written = op.argument_names.iter().zip(&op.rule.writes).filter(|(_, writes)| **writes);
    Ok((rule.communicates(), rule.imports(), written.map(|(name, _)| name.clone()).collect()))
}
