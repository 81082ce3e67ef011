//! Keeps the recorder's mode and its saved-tensor hooks out of the way of a passthrough.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lowtide_budget::Session;
use lowtide_hooks::{Bypass, Device, Spill};
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::backend::Torch;
use crate::torch::bindings;

/// Takes views past the modes of class `mode`, which `keys` lead to. Returns whether it could.
/// `autograd` is autograd's key.
#[pyfunction]
pub fn bypass_views(mode: Bound<'_, PyType>, keys: u64, autograd: u64) -> bool {
    // The class is leaked, so that no other can ever have its address.
    let (class, note_view) = (mode.into_ptr() as usize, crate::originals::note_view);
    lowtide_hooks::hook_views(Bypass { class, keys, autograd, note_view }).is_ok()
}

/// Whether one thread's recorder has stepped aside.
#[derive(Default)]
pub struct Standby(AtomicBool);

impl Standby {
    /// Comes on that thread, after anything that may begin or end a passthrough.
    pub fn follow(&self, py: Python<'_>, session: &mut Session<Torch>) -> PyResult<()> {
        let is_passing = session.is_passing_through();
        let torch = bindings(py)?;
        // Autograd's engine undoes what a node does to the thread's hooks.
        let is_in_node = || Ok::<_, PyErr>(torch.graph_task(py)? != -1);
        if self.0.load(Relaxed) == is_passing || is_in_node()? {
            return Ok(());
        }
        self.0.store(is_passing, Relaxed);
        if let Some((device, passthrough)) = session.backend().watched.zip(session.passthrough()) {
            let levels = Arc::downgrade(&passthrough.levels);
            lowtide_hooks::begin_bypass(device, passthrough.first_node, levels);
        }
        lowtide_hooks::set_spill(spill_at_limit(py, session)?);
        let change = if is_passing { &torch.stand_by } else { &torch.resume };
        torch.helper(py, change, ()).map(drop)
    }

    /// The block is over, and has taken its hooks with it.
    pub fn end(&self) {
        if self.0.swap(false, Relaxed) {
            lowtide_hooks::set_spill(None);
        }
        lowtide_hooks::end_bypass();
    }
}

/// The op at which a passthrough grows has had no room made for it. So what it asks for beyond the
/// limit comes from host memory, unless that could be a search for kernels, which takes all it can.
fn spill_at_limit(py: Python<'_>, session: &mut Session<Torch>) -> PyResult<Option<Spill>> {
    let level = session.passthrough().and_then(|it| it.ceiling);
    let (Some(level), Some(Device::Cuda(index))) = (level, session.backend().watched) else {
        return Ok(None);
    };
    let searches = bindings(py)?.searches_for_kernels.call0(py)?.is_truthy(py)?;
    let tier = session.backend().outlet.upgrade().and_then(|it| it.tier(Some(index)));
    Ok(tier.filter(|_| !searches).map(|tier| Spill { tier, level }))
}
