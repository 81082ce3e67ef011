//! The second run that proves a custom call. Its `Rehearsal` mode is in `lowtide._torch.rehearsal`.

use lowtide_ops::{Kernels, OpClass, custom};
use lowtide_tape::Backend;
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;

use crate::backend::{Call, Torch};
use crate::buffer::Buffer;
use crate::torch::bindings;

/// See [`Backend::rehearse`].
pub fn rehearse(
    py: Python<'_>,
    backend: &mut Torch,
    call: &Call,
    inputs: &[&Buffer],
) -> PyResult<Option<Vec<Buffer>>> {
    let torch = bindings(py)?;
    let mode = torch.helper(py, &torch.rehearsal, ())?;
    backend.rehearsal = Some(mode.clone().unbind());
    let results = backend.run(call, inputs);
    backend.rehearsal = None;
    let is_refusal = |error: &PyErr| torch.is_refusal.call1(py, (error.value(py),))?.is_truthy(py);
    let results = match results {
        Err(error) if error.is_instance_of::<PyException>(py) && !is_refusal(&error)? => {
            return Ok(None);
        }
        results => results?,
    };
    // A replay does not have the user's `with torch.device(...)`.
    if !results.iter().all(|it| it.is_on_its_device(py)) {
        return Ok(None);
    }
    let is_cpu = inputs.iter().copied().chain(&results).all(Buffer::is_on_cpu);
    for op in mode.getattr(intern!(py, "ops"))?.try_iter()? {
        let operator = backend.operators.get(&op?)?;
        let repeats =
            operator.rule.repeats_on(Kernels { is_cpu, ..Kernels::default() }, || Ok(false));
        if (repeats != Ok::<_, ()>(true) && operator.rule.class != OpClass::View)
            || custom::reads_values(&operator.name)
        {
            return Ok(None);
        }
    }
    Ok(Some(results))
}

/// See [`Backend::scramble`].
pub fn scramble(py: Python<'_>, buffer: &Buffer) -> PyResult<()> {
    let torch = bindings(py)?;
    torch.helper(py, &torch.scramble, (buffer.acquire(py, true)?,)).map(drop)
}
