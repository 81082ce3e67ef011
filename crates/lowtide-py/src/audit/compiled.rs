//! Compiled regions: hands a `lowtide._audit.graphs.Graph` to the comparison with its eager run.

use lowtide_audit::compiled::{self, Comparison, Run, Way};
use lowtide_audit::{Array, COMPILED, Dtype, Place, Spec, Unchecked};
use pyo3::prelude::*;

use super::auditor::{Auditor, is_in_backward};
use super::functions::{copy, hold};
use super::tensor::PyTensor;
use super::tools::{attempt, dtype_of, hidden, uncounted};

/// Offsets are kept to this many elements, since a compiled kernel may count on the alignment.
const ALIGNMENT: usize = 64;

struct Graph<'a, 'py>(&'a Bound<'py, PyAny>);

#[derive(FromPyObject)]
struct Ran<'py> {
    results: Bound<'py, PyAny>,
    differentiable: Vec<usize>,
    gradients: Bound<'py, PyAny>,
    precision: Bound<'py, PyAny>,
    draws: bool,
}

impl Graph<'_, '_> {
    fn try_run(&self, way: Way, inputs: &[Array], gradients: &[Array]) -> PyResult<Option<Run>> {
        let py = self.0.py();
        let place = |it: &Array| {
            let spec = Spec { offset: it.spec().offset % ALIGNMENT, ..it.spec().clone() };
            PyTensor::new(py, spec, it.view()).map(|it| it.tensor)
        };
        let tensors = |arrays: &[Array]| -> PyResult<Vec<_>> {
            hidden(py, || arrays.iter().map(place).collect())
        };
        let args = (way == Way::Compiled, tensors(inputs)?, tensors(gradients)?);
        let ran: Ran = uncounted(|| self.0.call_method1("run", args))?.extract()?;
        let (Some(results), Some(gradients)) = (hold(&ran.results)?, hold(&ran.gradients)?) else {
            return Ok(None);
        };
        Ok(Some(Run {
            results: copy(&results)?,
            differentiable: ran.differentiable,
            gradients: copy(&gradients)?,
            precision: dtype_of(&ran.precision)?.unwrap_or(Dtype::Bf16),
            draws: ran.draws,
        }))
    }
}

impl compiled::Graph for Graph<'_, '_> {
    type Error = PyErr;

    fn run(&mut self, way: Way, inputs: &[Array], gradients: &[Array]) -> PyResult<Option<Run>> {
        Ok(attempt(self.0.py(), self.try_run(way, inputs, gradients))?.flatten())
    }

    fn ops(&mut self) -> PyResult<usize> {
        self.0.call_method0("count_ops")?.extract()
    }

    fn cut(&mut self, ops: usize) -> PyResult<()> {
        self.0.call_method1("cut", (ops,)).map(drop)
    }

    fn place(&mut self, op: usize) -> PyResult<Place> {
        let (op, location, module) = self.0.call_method1("place", (op,))?.extract()?;
        Ok(Place { op, location, module })
    }
}

/// A compiled region is about to run. `graph` is `None` if it cannot be run again.
pub fn check(auditor: &Auditor, graph: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = graph.py();
    if !auditor.state(py).audit.covers(COMPILED) {
        return Ok(());
    }
    let outcome = if graph.is_none() { None } else { attempt(py, compare(auditor, graph))? };
    if let Some(why) = outcome.unwrap_or(Some(Unchecked::Compiled)) {
        auditor.state(py).audit.skip(COMPILED, why);
    }
    Ok(())
}

/// Returns why there was no comparison, if there was none.
fn compare(auditor: &Auditor, graph: &Bound<'_, PyAny>) -> PyResult<Option<Unchecked>> {
    let py = graph.py();
    let Some(inputs) = hold(&graph.getattr("inputs")?)? else {
        return Ok(Some(Unchecked::Compiled));
    };
    let specs: Vec<_> = inputs.iter().map(|input| input.spec.clone()).collect();
    let (identity, in_backward) = (graph.getattr("identity")?.extract()?, is_in_backward(py)?);
    if !auditor.state(py).audit.wants_graph(identity, &specs, in_backward) {
        return Ok(Some(Unchecked::Compiled));
    }
    let (inputs, graph) = (copy(&inputs)?, &mut Graph(graph));
    match compiled::compare(graph, &inputs)? {
        Comparison::Same => auditor.state(py).audit.pass(COMPILED),
        Comparison::Skipped(why) => return Ok(Some(why)),
        Comparison::Differs { phase, error } => {
            let (region, _) = hidden(py, || auditor.state(py).here(py, COMPILED))?;
            let op = attempt(py, compiled::blame(graph, &inputs))?.flatten();
            let finding = compiled::finding(&region, op, (phase, error), specs);
            auditor.state(py).audit.blame_graph(identity, finding);
        }
    }
    Ok(None)
}
