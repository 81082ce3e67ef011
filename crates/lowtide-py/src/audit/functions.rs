//! Custom autograd Functions: their place in the graph, and the check of their formulas.

use std::hash::{BuildHasher, Hash};

use lowtide_audit::formula::{self, Verdict};
use lowtide_audit::recompute::Action;
use lowtide_audit::{Array, Dtype, Place, Unchecked};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use rustc_hash::FxBuildHasher;

use super::auditor::Auditor;
use super::held::Held;
use super::tools::{attempt, dtype_of, hidden, uncounted};

/// The name under which compiled graphs are counted.
const COMPILED: &str = "torch.compile";

/// Drives a `lowtide._audit.probe.Probe`.
struct Probe<'a, 'py>(&'a Bound<'py, PyAny>);

/// `None` unless every tensor in the list can be read.
fn hold<'py>(tensors: &Bound<'py, PyAny>) -> PyResult<Option<Vec<Held<'py>>>> {
    hidden(tensors.py(), || tensors.try_iter()?.map(|tensor| Held::of(&tensor?)).collect())
}

fn copy(py: Python<'_>, tensors: &[Held<'_>]) -> PyResult<Vec<Array>> {
    hidden(py, || tensors.iter().map(Held::to_array).collect())
}

fn digest(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

impl<'py> Probe<'_, 'py> {
    fn tensors<'a>(
        &self,
        arrays: impl Iterator<Item = &'a Array>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let py = self.0.py();
        // The elements of an expanded tensor have to move independently.
        let place = |array: &Array| {
            let (spec, is_dense) = (array.spec(), array.spec().span() == array.spec().elements());
            let spec = if is_dense && !spec.strides.contains(&0) {
                spec.packed()
            } else {
                spec.row_major()
            };
            Held::new(py, spec, array.view()).map(|held| held.tensor)
        };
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
        let is_plain = |held: &Vec<Held>| held.iter().all(|it| !it.spec.is_conj && !it.spec.is_neg);
        hold(&results)?.filter(is_plain).map(|held| copy(py, &held)).transpose()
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
    let site = hidden(py, || {
        let places = &mut auditor.state(py).places;
        let (site, _) = places.here(py, name)?;
        places.claim_node(py, &site).map(|()| site)
    })?;
    if probe.is_none() || !auditor.covers(name) {
        return Ok(());
    }
    let inputs = hold(&probe.getattr("inputs")?)?;
    let Some(inputs) = inputs.filter(|it| it.iter().all(|it| !it.spec.is_conj && !it.spec.is_neg))
    else {
        auditor.state(py).ledger.tally(name, Some(Unchecked::NoReference));
        return Ok(());
    };
    let specs: Vec<_> = inputs.iter().map(|input| input.spec.clone()).collect();
    let switches: String = probe.getattr("switches")?.extract()?;
    {
        let mut state = auditor.state(py);
        let is_known = state.ledger.findings().iter().any(|finding| finding.place.op == name);
        if is_known || !state.is_first(digest((name, &site.location, &specs, switches))) {
            return Ok(());
        }
    }
    let verdict = copy(py, &inputs).and_then(|inputs| formula::check(&mut Probe(probe), &inputs));
    let verdict = attempt(py, verdict)?.unwrap_or(Verdict::Unsure);
    let positions: Vec<usize> = probe.getattr("positions")?.extract()?;
    let ledger = &mut auditor.state(py).ledger;
    ledger.tally(name, (verdict == Verdict::Unsure).then_some(Unchecked::NoReference));
    if let Verdict::Wrong(it) = verdict {
        ledger.add(it.finding(Place::clone(&site), positions[it.input], specs));
    }
    Ok(())
}

pub fn enter_compiled(auditor: &Auditor, py: Python<'_>) -> PyResult<()> {
    hidden(py, || {
        let mut state = auditor.state(py);
        let (site, _) = state.places.here(py, COMPILED)?;
        state.places.claim_node(py, &site)?;
        state.ledger.tally(COMPILED, Some(Unchecked::Compiled));
        state.watch.note(Action::Compiled, site, Vec::new(), None);
        Ok(())
    })
}
