//! What autograd holds in place of a deferred tensor: its node, and a handle on each of its leaves.

use std::sync::Arc;

use pyo3::prelude::*;

use super::deferred::{Contents, Deferred, Fate, Reader};
use super::job::Job;
use super::leaves::{Leaf, Pins, leaves_of};
use super::{Node, backward, locked};
use crate::handle::{Handle, check_version};
use crate::shared::SharedSession;
use crate::tensors::Layout;
use crate::torch::bindings;
use crate::versions::Version;

/// See the module's description.
pub struct SavedRows {
    shared: Arc<SharedSession>,
    node: Arc<Node>,
    layout: Layout,
    fate: Arc<Fate>,
    leaves: Vec<(Arc<Leaf>, Handle)>,
    version: Version,
}

impl SavedRows {
    /// `None` unless `tensor` is a wide deferred tensor of this session.
    pub fn pack(
        shared: &Arc<SharedSession>,
        tensor: &Bound<'_, PyAny>,
    ) -> PyResult<Option<SavedRows>> {
        let own = Deferred::of(tensor)?.filter(|it| Arc::ptr_eq(&it.shared, shared));
        let Some((node, deferred)) = own.and_then(|it| Some((it.node()?, it))) else {
            return Ok(None);
        };
        let (py, mut leaves) = (tensor.py(), Vec::new());
        for leaf in leaves_of([&node]) {
            if let Some(whole) = leaf.as_tensor(py)? {
                leaves.push((leaf, Handle::pack(shared, &whole)?));
            }
        }
        let Some(version) = Version::of(tensor, &deferred.kind)? else { return Ok(None) };
        Ok(Some(SavedRows {
            shared: shared.clone(),
            node,
            layout: deferred.layout_of(tensor)?,
            fate: deferred.fate.clone(),
            leaves,
            version,
        }))
    }

    /// It stays deferred only for a node that is known to cope with that.
    pub fn unpack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        check_version(py, &self.version, &self.layout)?;
        let written = locked(&self.fate.written).as_ref().map(|it| it.bind(py).clone());
        if let Some(storage) = written {
            return bindings(py)?.bare(py, || self.layout.rebuild(&storage));
        }
        let mut held = Vec::new();
        for (leaf, handle) in &self.leaves {
            held.push(handle.load(py, false)?);
            held.last().map_or(Ok(()), |tensor| leaf.restore(tensor))?;
        }
        let contents = Contents::Rows(self.node.clone(), Arc::new(Pins::of(py, [&self.node])));
        let output = Job::whole(&self.node).outputs.remove(0);
        let whole = Deferred::create(py, &self.shared, output, contents, self.fate.clone())?;
        let deferred = Deferred::of(&whole)?.expect("it has just been made");
        let tensor = deferred.view(&whole, &self.layout)?;
        if backward::running(py)?.is_none() {
            deferred.fill(py, Reader { name: Some("a backward that is not tiled"), site: None })?;
        }
        Ok(tensor)
    }
}
