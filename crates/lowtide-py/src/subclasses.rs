//! Lets a new tensor stand for an object that a custom Function saved, and lowtide let go of.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::tensors::{attribute_of, is_plain_type};
use crate::torch::bindings;

/// All that Python knows of a tensor beyond its data and its place in the graph.
pub struct Identity {
    class: Py<PyType>,
    attributes: Py<PyAny>,
}

impl Identity {
    /// `None` if there is more to it: slots, or a finalizer, which would run twice.
    pub fn of(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Identity>> {
        let (py, torch, class) = (tensor.py(), bindings(tensor.py())?, tensor.get_type());
        let size = |class: &Bound<'_, PyType>| -> PyResult<usize> {
            class.getattr(intern!(py, "__basicsize__"))?.extract()
        };
        if !is_plain_type(torch, tensor)
            && (size(&class)? != size(torch.tensor_type.bind(py))?
                || class.hasattr(intern!(py, "__del__"))?)
        {
            return Ok(None);
        }
        let attributes = attribute_of(tensor, intern!(py, "__dict__"))?;
        Ok(Some(Identity { class: class.unbind(), attributes: attributes.unbind() }))
    }

    /// `as_subclass` would make another tensor, with another node.
    pub fn give_to(self, plain: &Bound<'_, PyAny>) -> PyResult<()> {
        plain.setattr(intern!(plain.py(), "__dict__"), self.attributes)?;
        plain.setattr(intern!(plain.py(), "__class__"), self.class)
    }
}
