//! Runs built-in ops under autograd, and follows those whose derivative is suspect into backward.

use std::panic::resume_unwind;
use std::thread;

use lowtide_audit::derivative::{Autograd, Derivative};
use lowtide_audit::kernel::{Case, Copies, Outputs};
use lowtide_audit::{Array, Site, Tensor, Unchecked, Verdict};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::auditor::{Auditor, guarded};
use super::bench::TorchBench;
use super::parsed::{Parsed, Recipe};
use super::tensor::PyTensor;
use super::tools::{attempt, hidden, reading, uncounted, use_tool};
use crate::torch::bindings;

impl<'py> TorchBench<'_, 'py> {
    /// Calls a method of a `lowtide._audit.derivatives.Tracked`. That runs on a new thread, which
    /// has none of the step's modes and hooks, and numbers its autograd nodes for itself.
    fn with_autograd(
        &self,
        method: &str,
        case: &Case,
        tracked: &[usize],
        gradients: &[Option<Array>],
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = self.result.py();
        let place = |it: &Array| PyTensor::new(py, it.spec().clone(), it.view());
        let job = hidden(py, || {
            let operands = case.operands.iter().map(place).collect::<PyResult<Vec<_>>>()?;
            let pick =
                |places: &[usize]| Vec::from_iter(places.iter().map(|&at| &operands[at].tensor));
            let gradients = gradients
                .iter()
                .map(|it| Ok(it.as_ref().map(place).transpose()?.map(|it| it.tensor)));
            let gradients = gradients.collect::<PyResult<Vec<_>>>()?;
            let op = &self.parsed.op.operator.object;
            let args = (op, pick(tracked), pick(&case.call.written), gradients);
            let bind = use_tool(py, |it| &it.with_autograd, args)?;
            Ok(self.parsed.invoke(&bind, &case.call, &operands)?.unbind())
        })?;
        let work = || uncounted(|| Python::attach(|py| job.call_method0(py, method)));
        let result = py.detach(|| {
            thread::scope(|scope| {
                let worker =
                    thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work)?;
                worker.join().unwrap_or_else(|panic| resume_unwind(panic))
            })
        });
        Ok(result?.into_bound(py))
    }
}

impl Autograd for TorchBench<'_, '_> {
    fn differentiable(&mut self, case: &Case, tracked: &[usize]) -> PyResult<Option<Vec<bool>>> {
        let flags = self.with_autograd("differentiable", case, tracked, &[]);
        let flags: Option<Vec<bool>> =
            attempt(self.result.py(), flags.and_then(|it| it.extract()))?;
        let defined = |flags: Vec<bool>| {
            let is_defined = |at: usize| !case.call.is_scratch(at, flags.len());
            flags.iter().enumerate().map(|(at, &flag)| flag && is_defined(at)).collect()
        };
        Ok(flags.map(defined))
    }

    fn gradients(
        &mut self,
        case: &Case,
        tracked: &[usize],
        gradients: &Outputs,
    ) -> PyResult<Option<Vec<Array>>> {
        let py = self.result.py();
        let Some(found) = attempt(py, self.with_autograd("gradients", case, tracked, gradients))?
        else {
            return Ok(None);
        };
        found.try_iter()?.map(|it| copy(&it?)).collect()
    }
}

/// `None` for anything but an ordinary tensor.
fn copy(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
    let held = hidden(tensor.py(), || PyTensor::of(tensor))?;
    held.filter(|it| !it.spec.is_conj && !it.spec.is_neg).map(|it| it.to_array()).transpose()
}

/// The operands for which the running op is to have a gradient.
fn tracked(py: Python<'_>, operands: &[PyTensor<'_>]) -> PyResult<Vec<usize>> {
    let mut tracked = Vec::new();
    if bindings(py)?.is_grad_enabled(py)? {
        for (index, operand) in operands.iter().enumerate() {
            tracked.extend(operand.needs_grad()?.then_some(index));
        }
    }
    Ok(tracked)
}

/// Whether a tensor is a leaf, or made from one by moving its elements.
fn is_free(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let mut node = tensor.getattr("grad_fn")?;
    while !node.is_none() && !node.hasattr("variable")? {
        if !lowtide_ops::only_moves(&node.call_method0("name")?.extract::<String>()?) {
            return Ok(false);
        }
        node = node.getattr("next_functions")?.get_item(0)?.get_item(0)?;
    }
    Ok(true)
}

/// Gives the derivative of the call on `bench` its quick check, if that is due.
pub fn screen<'py>(
    auditor: &Auditor,
    bench: &mut TorchBench<'_, 'py>,
    copies: &Copies<PyTensor<'py>>,
    site: &Site,
) -> PyResult<()> {
    let (py, parsed) = (bench.result.py(), bench.parsed);
    let Parsed { call, operands, .. } = parsed;
    let tracked = reading(py, || tracked(py, operands))?;
    if !auditor.state(py).audit.wants_derivative(site, call, operands, &tracked) {
        return Ok(());
    }
    let is_free = hidden(py, || is_free(&operands[0].tensor))?;
    let derivative = Derivative { case: copies.case(call, operands)?, tracked, is_free };
    match derivative.screen(bench)? {
        Verdict::Right => {}
        Verdict::Unsure => {
            let name = format!("derivative of {}", site.op);
            auditor.state(py).audit.skip(&name, Unchecked::NoReference);
        }
        Verdict::Wrong(outputs) => {
            let all = hidden(py, || parsed.outputs(bench.result, operands))?.unwrap_or_default();
            let wanted = all.into_iter().zip(&outputs).filter(|(_, is_wanted)| **is_wanted);
            let results = wanted.filter_map(|(it, _)| Some(it?.tensor.unbind())).collect();
            let (recipe, site) = (parsed.recipe(), site.clone());
            let suspect = Suspect { derivative, outputs, recipe, site, slots: Vec::new(), node: 0 };
            auditor.state(py).unhooked = Some(Unhooked { suspect, results });
        }
    }
    Ok(())
}

/// A suspect whose op has just run. Its results get their autograd node only after that.
pub struct Unhooked {
    suspect: Suspect,
    /// The differentiable ones.
    results: Vec<Py<PyAny>>,
}

impl Unhooked {
    /// Comes at the next op.
    pub fn hook(self, py: Python<'_>, auditor: &Auditor) -> PyResult<()> {
        let Unhooked { mut suspect, results } = self;
        let Some(first) = results.first().map(|it| it.bind(py)) else { return Ok(()) };
        // A write to a view gets its gradient through the base.
        if !hidden(py, || first.getattr("_base"))?.is_none() {
            return suspect.confirm(py, auditor, None);
        }
        let node = hidden(py, || first.getattr("grad_fn"))?;
        if node.is_none() {
            return Ok(());
        } else if node.is(bindings(py)?.current_node.bind(py).call0()?) {
            return suspect.confirm(py, auditor, None);
        }
        for result in &results {
            let is_own = hidden(py, || result.getattr(py, "grad_fn"))?.is(&node);
            let slot = hidden(py, || result.getattr(py, "output_nr"))?.extract(py)?;
            suspect.slots.push(is_own.then_some(slot));
        }
        suspect.node = node.call_method0(intern!(py, "_sequence_nr"))?.extract()?;
        node.call_method1("register_hook", (suspect,)).map(drop)
    }
}

/// A hook for the autograd node of an op whose derivative failed the quick check.
#[pyclass(frozen, module = "lowtide._native.audit")]
struct Suspect {
    derivative: Derivative,
    outputs: Vec<bool>,
    recipe: Recipe,
    site: Site,
    /// For each differentiable output, its place among the gradients that the node receives.
    slots: Vec<Option<usize>>,
    node: u64,
}

#[pymethods]
impl Suspect {
    fn __call__(&self, _made: &Bound<'_, PyAny>, received: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = received.py();
        let Ok(auditor) = use_tool(py, |it| &it.active, ())?.cast_into::<Auditor>() else {
            return Ok(());
        };
        // A faulty kernel in this node has its own finding.
        if auditor.get().state(py).faulty_node == Some(self.node) {
            return Ok(());
        }
        let work = || {
            let gradient = |slot: &Option<usize>| match slot.map(|at| received.get_item(at)) {
                Some(Ok(tensor)) if !tensor.is_none() => copy(&tensor),
                _ => Ok(None),
            };
            let gradients = self.slots.iter().map(gradient).collect::<PyResult<Vec<_>>>()?;
            self.confirm(py, auditor.get(), Some(&gradients))
        };
        guarded(|| attempt(py, work()).map(drop))
    }
}

impl Suspect {
    fn confirm(
        &self,
        py: Python<'_>,
        auditor: &Auditor,
        gradients: Option<&[Option<Array>]>,
    ) -> PyResult<()> {
        let (parsed, result) = (&self.recipe.bind(py), &mut py.None().into_bound(py));
        let context = &|| Err(PyRuntimeError::new_err("the op is no longer running"));
        let bench = &mut TorchBench { parsed, result, context, block_bytes: Vec::new() };
        if let Some(finding) =
            self.derivative.confirm(bench, &self.outputs, gradients, &self.site)?
        {
            auditor.state(py).audit.report(finding);
        }
        Ok(())
    }
}
