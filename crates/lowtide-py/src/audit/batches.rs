//! Splits `_foreach_` and fused optimizer calls, whose operands may be the whole model.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::tools::hidden;
use crate::dispatch::Invocation;

/// A group holds no more elements than this in its first list, unless one tensor does.
const GROUP_ELEMENTS: usize = 1 << 23;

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
    let (mut bounds, mut held) = (vec![0], 0);
    for (index, size) in sizes.iter().enumerate() {
        if held > 0 && held + size > GROUP_ELEMENTS {
            bounds.push(index);
            held = 0;
        }
        held += size;
    }
    if bounds.len() == 1 || call.kwargs.is_some_and(|it| it.contains("out").unwrap_or(true)) {
        return Ok(None);
    }
    bounds.push(sizes.len());
    let results = PyList::empty(py);
    for group in bounds.windows(2) {
        let cut = |arg: Bound<'py, PyAny>| match arg.cast::<PyList>() {
            Ok(list) if list.len() == sizes.len() => list.get_slice(group[0], group[1]).into_any(),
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
