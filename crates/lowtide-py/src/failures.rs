//! Reads what Python knows of an out-of-memory error, and writes its message.

use lowtide_budget::failures::Shortage;
use lowtide_budget::{Error, Session};
use lowtide_text::{Census, Optimizer, Refusal};
use lowtide_units::Bytes;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::backend::Torch;
use crate::errors::SessionResult;
use crate::torch::bindings;

/// Mirrors `lowtide._torch.census.Census`.
#[derive(FromPyObject)]
struct Counted {
    weights: u64,
    trained: u64,
    fp8_saving: u64,
    gradients: u64,
    state: u64,
    vocabularies: Vec<u64>,
    optimizer: Option<CountedOptimizer>,
    may_expand: bool,
}

/// Mirrors `lowtide._torch.census.Optimizer`.
#[derive(FromPyObject)]
struct CountedOptimizer {
    name: String,
    elements: u64,
    largest: u64,
    missing_state: u64,
    may_fuse: bool,
    may_loop: bool,
}

/// Mirrors `lowtide._engine.refusals.Refusal`.
#[derive(FromPyObject)]
pub struct Refused {
    message: String,
    lines: Vec<String>,
    node: Option<(String, u64)>,
    optimizer: Option<Py<PyAny>>,
}

/// Counts what is on `device`. `running` is the optimizer whose step has failed.
///
/// It looks at objects that are not the step's, so if it fails the message goes without it.
pub fn census(py: Python<'_>, device: &str, running: Option<&Py<PyAny>>) -> PyResult<Census> {
    match count(py, device, running) {
        Err(error) if error.is_instance_of::<PyException>(py) => Ok(Census::default()),
        counted => counted,
    }
}

fn count(py: Python<'_>, device: &str, running: Option<&Py<PyAny>>) -> PyResult<Census> {
    let torch = bindings(py)?;
    let it: Counted = torch.helper(py, &torch.take_census, (device, running))?.extract()?;
    Ok(Census {
        weights: Bytes(it.weights),
        trained: Bytes(it.trained),
        fp8_saving: Bytes(it.fp8_saving),
        gradients: Bytes(it.gradients),
        state: Bytes(it.state),
        vocabularies: it.vocabularies,
        optimizer: it.optimizer.map(|it| Optimizer {
            name: it.name,
            elements: it.elements,
            largest: Bytes(it.largest),
            missing_state: Bytes(it.missing_state),
            may_fuse: it.may_fuse,
            may_loop: it.may_loop,
        }),
        may_expand: it.may_expand,
    })
}

pub fn message(
    py: Python<'_>,
    session: &Session<Torch>,
    mut shortage: Shortage,
    refused: Option<&Refused>,
) -> PyResult<String> {
    let running = refused.and_then(|it| it.optimizer.as_ref());
    let mut census = census(py, shortage.device(), running)?;
    // What follows a backward may be no optimizer's work.
    census.optimizer.take_if(|_| refused.is_some() && shortage.is_in_update() && running.is_none());
    let refusal = refused.map(|it| {
        let (node, sequence) = it.node.clone().unzip();
        (Refusal { lines: it.lines.clone(), node, ..Refusal::parse(&it.message) }, sequence)
    });
    if let Some(obstacle) = refused.and_then(|_| crate::offload::set_last_obstacle(None)) {
        shortage.note_obstacle(obstacle);
    }
    let mut offloaded = lowtide_hooks::in_tiers();
    *if shortage.device() == "cpu" { &mut offloaded.host } else { &mut offloaded.disk } =
        Bytes::ZERO;
    let outlet = session.tape().describer().outlet.upgrade();
    let unused_tier = outlet.and_then(|it| it.unused_tier(shortage.device()));
    Ok(shortage.explain(session.tape(), (census, offloaded, unused_tier), refusal).to_string())
}

/// Turns a shortage into a `BudgetError`. That needs the session, whose tape names the holders.
pub fn explained<T>(
    py: Python<'_>,
    session: &Session<Torch>,
    result: SessionResult<T>,
    refused: Option<&Refused>,
) -> SessionResult<T> {
    let Err(Error::Budget(shortage)) = result else { return result };
    let floor = shortage.floor;
    let message = message(py, session, *shortage, refused)?;
    let arguments = (message, floor.bytes.0, floor.is_lower_bound);
    Err(PyErr::from_value(bindings(py)?.budget_error.bind(py).call1(arguments)?).into())
}
