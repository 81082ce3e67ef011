//! Splits `_foreach_` and fused optimizer calls, whose operands may be the whole model.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::tools::hidden;
use crate::dispatch::Invocation;

/// Calls `run` on a few of the problems at a time. `None` if they make one group.
pub fn in_groups<'py>(
    call: &Invocation<'_, 'py>,
    run: impl Fn(&Invocation<'_, 'py>) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = call.func.py();
    let Some(first) = call.args.iter().find_map(|arg| arg.cast_into::<PyList>().ok()) else {
        return Ok(None);
    };
    let count = |tensor: Bound<'_, PyAny>| tensor.call_method0(intern!(py, "numel"))?.extract();
    let sizes: Vec<usize> = hidden(py, || first.iter().map(count).collect())?;
    let groups = lowtide_audit::groups(&sizes);
    if groups.len() == 1 || call.kwargs.is_some_and(|it| it.contains("out").unwrap_or(true)) {
        return Ok(None);
    }
    let results = PyList::empty(py);
    for group in groups {
        let cut = |arg: Bound<'py, PyAny>| match arg.cast::<PyList>() {
            Ok(list) if list.len() == sizes.len() => {
                list.get_slice(group.start, group.end).into_any()
            }
            _ => arg,
        };
        let args = PyTuple::new(py, call.args.iter().map(cut))?;
        let result = run(&Invocation { args: &args, ..*call })?;
        if !result.is_none() {
            result.try_iter()?.try_for_each(|item| results.append(item?))?;
        }
    }
    Ok(Some(if results.is_empty() { py.None().into_bound(py) } else { results.into_any() }))
}
