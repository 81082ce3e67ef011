//! Finds the weights, gradients and state that could leave the device, or come back.

use std::sync::atomic::Ordering::Relaxed;

use lowtide_offload::Role;
use lowtide_tape::{Scope, StorageKey};
use lowtide_text::Obstacle;
use lowtide_units::Bytes;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::outlet::Outlet;
use super::storages;
use crate::autograd::read_graph;
use crate::devices::Device;
use crate::tensors::{bytes_of, key_of};
use crate::torch::bindings;

/// A smaller storage stays where it is.
pub(super) const SMALLEST_MOVED: Bytes = Bytes(16 << 10);

/// A storage that could leave or come back.
pub(super) type Movable<'py> = (Role, Bytes, Bound<'py, PyAny>);

/// The storages that nobody would miss if they moved, or why there are none.
#[derive(Default)]
pub(super) struct Found<'py> {
    pub movable: Vec<Movable<'py>>,
    pub obstacle: Option<Obstacle>,
}

/// See the module's description.
#[derive(Default)]
pub struct Finder {
    /// Somebody has taken their addresses in this step.
    exposed: FxHashSet<StorageKey>,
    /// The leaves that the running backward gives their first gradient.
    pub new_leaves: Vec<Py<PyAny>>,
}

impl Finder {
    /// Whoever has the address may still use it, so the storage stays for the rest of the step.
    pub fn note_exposed(&mut self, key: StorageKey) {
        self.exposed.insert(key);
    }

    pub(super) fn is_exposed(&self, storage: &Bound<'_, PyAny>) -> bool {
        self.exposed.contains(&key_of(storage))
    }

    pub(super) fn forget_exposed(&mut self) {
        self.exposed.clear();
    }

    /// `None` if nothing may move at this moment.
    pub(super) fn find<'py>(
        &self,
        py: Python<'py>,
        (outlet, device): (&Outlet, &Device),
        scope: Scope,
    ) -> PyResult<Option<Found<'py>>> {
        let torch = bindings(py)?;
        if outlet.is_sharded.load(Relaxed) {
            return Ok(Some(Found::default()));
        }
        if !torch.offload.is_safe_point.call1(py, (&device.torch_device,))?.is_truthy(py)? {
            return Ok(None);
        }
        let request = (&device.torch_device, scope.spares_old.then_some(&self.new_leaves));
        let (lists, is_sharded, has_graph): ([Vec<Bound<'py, PyAny>>; 3], bool, bool) =
            torch.helper(py, &torch.offload.find_movable, request)?.extract()?;
        outlet.is_sharded.fetch_or(is_sharded, Relaxed);
        let files = if device.is_cpu { lowtide_hooks::loaded_files() } else { Vec::new() };
        let mut movable = Vec::new();
        let takes_saved = scope.takes_saved && !is_sharded && !has_graph;
        let saved = takes_saved.then(|| saved_storages(py, device)).transpose()?;
        let lasting = [Role::State, Role::Gradient, Role::Weight].into_iter().zip(lists);
        for (role, storages) in lasting.chain(saved.map(|it| (Role::Saved, it))) {
            for storage in storages {
                let bytes = Bytes(bytes_of(&storage)?);
                if bytes >= SMALLEST_MOVED
                    && !self.is_exposed(&storage)
                    && (!device.is_cpu || storages::owns_bytes(&storage, &files)?)
                {
                    movable.push((role, bytes, storage));
                }
            }
        }
        Ok(Some(Found { movable, obstacle: has_graph.then_some(Obstacle::CudaGraph) }))
    }
}

/// What the nodes of all live graphs hold without hooks.
fn saved_storages<'py>(py: Python<'py>, device: &Device) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let torch = bindings(py)?;
    let roots = torch.helper(py, &torch.offload.live_nodes, ())?.extract()?;
    let nodes = torch.unseen(py, || read_graph(roots, true, 0))?.objects;
    torch.helper(py, &torch.offload.find_saved, (&device.torch_device, nodes))?.extract()
}
