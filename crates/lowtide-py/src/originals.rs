//! Saves the same object as autograd would, so that a later `tensor.data = other` reaches backward.
//!
//! Without hooks, a node holds its inputs themselves, and only a snapshot of its own results.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::subclasses::Identity;
use crate::tensors::{Kinds, Layout, attribute_of, detached, has_handler, is_sole_reference};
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
/// A block that stays open looks for cycles when it has at least so many more suspects.
const MORE_SUSPECTS: usize = 1024;

thread_local! {
    static LAST_OP: Cell<Option<LastOp>> = const { Cell::new(None) };
    /// The addresses of tensors that custom Functions are about to save, with their nodes' numbers.
    static ANNOUNCED: RefCell<Vec<(usize, u64)>> = const { RefCell::new(Vec::new()) };
    /// What was taken for an op's input, and may yet be its result.
    static SUSPECTS: RefCell<Vec<Weak<Original>>> = const { RefCell::new(Vec::new()) };
    /// How many of them were left after the last look.
    static OLD_SUSPECTS: Cell<usize> = const { Cell::new(0) };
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

/// A view has gone past the mode, and left this newest node.
pub fn note_view(node: u64) {
    LAST_OP.set(Some(LastOp { node, ..LAST_OP.get().unwrap_or_default() }));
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
        all.drain(..all.len().saturating_sub(MOST_ANNOUNCED));
        all.extend(tensors.iter_borrowed().map(|tensor| (tensor.as_ptr() as usize, node)));
    });
}

/// What a tensor is to the node that saves it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Holding it would make a cycle.
    OwnResult,
    /// A custom Function gets the very object back.
    Announced,
    Leaf,
    /// PyTorch does not tell, so this is a guess, and [`break_cycles`] makes up for a wrong one.
    Input,
}

pub fn role_of(torch: &Bindings, tensor: &Bound<'_, PyAny>) -> PyResult<Role> {
    let (py, address) = (tensor.py(), tensor.as_ptr() as usize);
    let announcer = ANNOUNCED.with_borrow_mut(|all| {
        all.iter().rposition(|it| it.0 == address).map(|index| all.remove(index).1)
    });
    if attribute_of(tensor, intern!(py, "is_leaf"))?.is_truthy()? {
        return Ok(if announcer.is_some() { Role::Announced } else { Role::Leaf });
    }
    if let Some(announcer) = announcer {
        let maker = sequence_of(&node_of(tensor)?)?;
        // A Function that it has called may have announced the same tensor since.
        if maker == announcer || ANNOUNCED.with_borrow(|all| all.contains(&(address, maker))) {
            return Ok(Role::OwnResult);
        } else if maker < announcer {
            return Ok(Role::Announced);
        }
    }
    // An op's node is made first. Then its inputs are saved, it runs, and its results are saved.
    let newest = torch.newest_node(py)?;
    let last = if has_handler(torch, tensor)? { None } else { LAST_OP.get() };
    let is_own_result = match last {
        Some(last) if last.result == (address, newest) => true,
        Some(last) if last.node + 1 == newest => false,
        // A view gets a newer node than its reader's if its base has been written.
        Some(last) if last.node < newest && last.result.0 != address && is_view(tensor)? => false,
        _ => {
            let node = node_of(tensor)?;
            sequence_of(&node)? == newest || awaits_result(&node)?
        }
    };
    Ok(if is_own_result { Role::OwnResult } else { Role::Input })
}

/// A tangent's formula, or an op on lists, makes further nodes before the result is saved.
fn awaits_result(node: &Bound<'_, PyAny>) -> PyResult<bool> {
    let slot = node.getattr_opt(intern!(node.py(), "_raw_saved_result")).ok().flatten();
    let data = slot.map(|slot| slot.getattr_opt(intern!(node.py(), "data"))).transpose()?;
    Ok(data.flatten().is_some_and(|data| data.is_none()))
}

fn is_view(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(!attribute_of(tensor, intern!(tensor.py(), "_base"))?.is_none())
}

/// The last resort, since it gives the node a Python object. `autograd.rs` says what that costs.
fn node_of<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    attribute_of(tensor, intern!(tensor.py(), "grad_fn"))
}

fn sequence_of(node: &Bound<'_, PyAny>) -> PyResult<u64> {
    node.call_method0(intern!(node.py(), "_sequence_nr"))?.extract()
}

/// Detaches each suspect that only handles can reach. Nobody can tell, and its graph can then die.
#[pyfunction]
pub fn break_cycles(py: Python<'_>) {
    let mut left = SUSPECTS.take();
    // Newest first, since a graph holds the older ones.
    left.reverse();
    left.retain(|it| {
        let intact = it.upgrade().filter(|it| it.is_intact());
        intact.is_some_and(|it| !it.is_unreachable() || it.detach(py).is_err())
    });
    left.reverse();
    OLD_SUSPECTS.set(left.len());
    SUSPECTS.with_borrow_mut(|all| all.append(&mut left));
}

/// A saved tensor. On one of the tape's storages, it lasts as long as anybody could change its data.
pub struct Original {
    tensor: Mutex<Option<Py<PyAny>>>,
    /// Present on one of the tape's storages.
    layout: Option<Arc<Layout>>,
    is_detached: AtomicBool,
    /// A custom Function will ask for the object.
    is_announced: AtomicBool,
    /// What that object was when it was let go.
    identity: Mutex<Option<Box<Identity>>>,
}

impl Original {
    pub fn new(tensor: &Bound<'_, PyAny>, layout: Option<Arc<Layout>>) -> Arc<Original> {
        let tensor = Mutex::new(Some(tensor.clone().unbind()));
        let (is_detached, is_announced, identity) = Default::default();
        Arc::new(Original { tensor, layout, is_detached, is_announced, identity })
    }

    /// Has the object's class and attributes outlast it.
    pub fn announce(&self) {
        self.is_announced.store(true, Relaxed);
    }

    /// Those of an announced object that has been let go.
    pub fn take_identity(&self) -> Option<Box<Identity>> {
        self.identity.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Comes before it lets go of `tensor`. False if that must not be.
    fn may_let_go(&self, tensor: &Bound<'_, PyAny>) -> bool {
        if !self.is_announced.load(Relaxed) || self.is_detached.load(Relaxed) {
            return true;
        }
        let Ok(Some(identity)) = Identity::of(tensor) else { return false };
        *self.identity.lock().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(identity));
        true
    }

    /// Has [`break_cycles`] look at it.
    pub fn suspect(self: &Arc<Self>, py: Python<'_>) {
        let count = SUSPECTS.with_borrow_mut(|all| {
            all.push(Arc::downgrade(self));
            all.len()
        });
        if count > 2 * OLD_SUSPECTS.get() + MORE_SUSPECTS {
            break_cycles(py);
        }
    }

    /// Whether it still holds the very object that was saved.
    pub fn is_intact(&self) -> bool {
        !self.is_detached.load(Relaxed) && self.lock().is_some()
    }

    fn detach(&self, py: Python<'_>) -> PyResult<()> {
        let Some(tensor) = self.tensor(py).filter(|it| self.may_let_go(it)) else { return Ok(()) };
        let detached = detached(&tensor)?;
        self.is_detached.store(true, Relaxed);
        self.lock().replace(detached.unbind());
        Ok(())
    }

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
        let both = parts.zip(self.layout.as_ref());
        if both.is_some_and(|(now, then)| now.storage.is(storage) && now.layout.is_like(then))
            && self.may_let_go(&tensor)
        {
            self.lock().take();
        }
    }
}

/// The saved tensors on one storage. Their handles own them.
#[derive(Default)]
pub struct Originals(RefCell<SmallVec<[Weak<Original>; 1]>>);

impl Originals {
    pub fn share(&self, tensor: &Bound<'_, PyAny>, layout: &Arc<Layout>) -> Arc<Original> {
        let mut all = self.0.borrow_mut();
        let is_it = |known: &Arc<Original>| known.lock().as_ref().is_some_and(|it| it.is(tensor));
        all.iter().rev().filter_map(Weak::upgrade).find(is_it).unwrap_or_else(|| {
            let original = Original::new(tensor, Some(layout.clone()));
            all.push(Arc::downgrade(&original));
            original
        })
    }

    /// From now on, `tensor` stands for the object that `original` has let go of.
    pub fn renew(&self, original: &Arc<Original>, tensor: &Bound<'_, PyAny>) {
        // It goes after the lock, since its destructor calls Python.
        let _detached = original.lock().replace(tensor.clone().unbind());
        original.is_detached.store(false, Relaxed);
        self.0.borrow_mut().push(Arc::downgrade(original));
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
