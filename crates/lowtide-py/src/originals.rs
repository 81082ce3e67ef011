//! Saves the same object as autograd would, so that a later `tensor.data = other` reaches backward.
//!
//! Without hooks, a node holds its inputs themselves, and only a snapshot of its own results.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::tensors::{Kinds, Layout, attribute_of, is_plain_type, is_sole_reference};
use crate::torch::Bindings;

/// What the mode has last seen on this thread. Nodes are numbered for each thread too.
#[derive(Clone, Copy, Default)]
struct LastOp {
    /// The number of the newest node after the last op.
    node: u64,
    /// The address of the first result of the last op that was no view, and the newest node then.
    result: (usize, u64),
}

/// A custom Function under `no_grad` announces tensors that are never saved.
const MOST_ANNOUNCED: usize = 64;

thread_local! {
    static LAST_OP: Cell<Option<LastOp>> = const { Cell::new(None) };
    /// The addresses of tensors that custom Functions are about to save, with their nodes' numbers.
    static ANNOUNCED: RefCell<Vec<(usize, u64)>> = const { RefCell::new(Vec::new()) };
}

/// The mode has run an op.
pub fn note_op(torch: &Bindings, result: &Bound<'_, PyAny>, is_view: bool) -> PyResult<()> {
    let node = torch.newest_node(result.py())?;
    let first = result.cast::<PyTuple>().ok().and_then(|all| all.get_borrowed_item(0).ok());
    let address = first.map_or(result.as_ptr(), |first| first.as_ptr()) as usize;
    let result = if is_view { LAST_OP.get().unwrap_or_default().result } else { (address, node) };
    LAST_OP.set(Some(LastOp { node, result }));
    Ok(())
}

/// The mode is about to miss some ops.
#[pyfunction]
pub fn forget_last_op() {
    LAST_OP.set(None);
}

/// A custom Function will save `tensors`. Its node may not be the newest by then.
#[pyfunction]
pub fn announce_saving(node: u64, tensors: &Bound<'_, PyTuple>) {
    ANNOUNCED.with_borrow_mut(|all| {
        all.extend(tensors.iter_borrowed().map(|tensor| (tensor.as_ptr() as usize, node)));
        all.drain(..all.len().saturating_sub(MOST_ANNOUNCED));
    });
}

/// Whether `tensor` is being saved by the node that made it. Holding it would then make a cycle.
pub fn is_own_result(torch: &Bindings, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (py, address) = (tensor.py(), tensor.as_ptr() as usize);
    let announcer = ANNOUNCED.with_borrow_mut(|all| {
        all.iter().rposition(|it| it.0 == address).map(|index| all.remove(index).1)
    });
    if attribute_of(tensor, intern!(py, "is_leaf"))?.is_truthy()? {
        return Ok(false);
    }
    if announcer.is_some() && announcer == Some(node_of(tensor)?) {
        return Ok(true);
    }
    // An op's node is made first. Then its inputs are saved, it runs, and its results are saved.
    let newest = torch.newest_node(py)?;
    match LAST_OP.get().filter(|_| is_plain_type(torch, tensor)) {
        Some(last) if last.result == (address, newest) => Ok(true),
        Some(last) if last.node + 1 == newest => Ok(false),
        // A view gets a newer node than its reader's if its base has been written.
        Some(last) if last.node < newest && last.result.0 != address && is_view(tensor)? => {
            Ok(false)
        }
        _ => Ok(node_of(tensor)? == newest),
    }
}

fn is_view(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(!attribute_of(tensor, intern!(tensor.py(), "_base"))?.is_none())
}

/// The last resort, since it gives the node a Python object. `autograd.rs` says what that costs.
fn node_of(tensor: &Bound<'_, PyAny>) -> PyResult<u64> {
    let node = attribute_of(tensor, intern!(tensor.py(), "grad_fn"))?;
    node.call_method0(intern!(tensor.py(), "_sequence_nr"))?.extract()
}

/// A saved tensor on one of the tape's storages, for as long as anybody could change its data.
pub struct Original {
    tensor: Mutex<Option<Py<PyAny>>>,
    layout: Layout,
}

impl Original {
    /// `None` once it has been let go, unchanged.
    pub fn tensor<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        self.lock().as_ref().map(|tensor| tensor.bind(py).clone())
    }

    fn lock(&self) -> MutexGuard<'_, Option<Py<PyAny>>> {
        self.tensor.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// PyTorch adds a reference to a tensor's Python object while C++ has any other.
    fn is_unreachable(&self) -> bool {
        self.lock().as_ref().is_some_and(is_sole_reference)
    }

    /// Lets go of the tensor, unless it has other data than when it was saved.
    fn release(&self, kinds: &mut Kinds, storage: &Bound<'_, PyAny>) {
        let Some(tensor) = self.tensor(storage.py()) else { return };
        let parts = kinds.take_apart(&tensor).ok().flatten();
        if parts.is_some_and(|now| now.storage.is(storage) && now.layout.is_like(&self.layout)) {
            self.lock().take();
        }
    }
}

/// The saved tensors on one storage. Their handles own them.
#[derive(Default)]
pub struct Originals(RefCell<SmallVec<[Weak<Original>; 1]>>);

impl Originals {
    pub fn share(&self, tensor: &Bound<'_, PyAny>, layout: &Layout) -> Arc<Original> {
        let mut all = self.0.borrow_mut();
        let is_it = |known: &Arc<Original>| known.lock().as_ref().is_some_and(|it| it.is(tensor));
        all.iter().rev().filter_map(Weak::upgrade).find(is_it).unwrap_or_else(|| {
            let tensor = Mutex::new(Some(tensor.clone().unbind()));
            let original = Arc::new(Original { tensor, layout: layout.clone() });
            all.push(Arc::downgrade(&original));
            original
        })
    }

    /// Lets go of those that only handles can reach, so that they no longer hold `storage`.
    pub fn release_unreachable(&self, kinds: &mut Kinds, storage: &Py<PyAny>) {
        // One at a time, since a view keeps its base within reach.
        while let Some(original) = self.take_unreachable() {
            Python::attach(|py| original.release(kinds, storage.bind(py)));
        }
    }

    fn take_unreachable(&self) -> Option<Arc<Original>> {
        let mut all = self.0.borrow_mut();
        all.retain(|it| it.strong_count() > 0);
        let index =
            all.iter().rposition(|it| it.upgrade().is_some_and(|it| it.is_unreachable()))?;
        all.remove(index).upgrade()
    }
}
