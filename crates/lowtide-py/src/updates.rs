//! Notices hooks that may update a weight during backward, before a late checksum has been read.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyWeakrefMethods, PyWeakrefReference};

use crate::tensors::attribute_of;

/// The post-accumulate-grad hooks of the last weight that was seen to have any.
#[derive(Default)]
pub struct UpdateHooks(Option<Py<PyWeakrefReference>>);

impl UpdateHooks {
    pub fn look_at(&mut self, weight: &Bound<'_, PyAny>) -> PyResult<()> {
        let hooks = attribute_of(weight, intern!(weight.py(), "_post_accumulate_grad_hooks"))?;
        if hooks.is_truthy()? {
            self.0 = PyWeakrefReference::new(&hooks).ok().map(Bound::unbind);
        }
        Ok(())
    }

    pub fn may_run(&self, py: Python<'_>) -> PyResult<bool> {
        let hooks = self.0.as_ref().and_then(|it| it.bind(py).upgrade());
        hooks.map_or(Ok(false), |hooks| hooks.is_truthy())
    }
}
