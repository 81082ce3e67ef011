//! Deferred tensors: results that are made a tile of rows at a time, and never exist whole.
//!
//! `entry.rs` takes each op that begins or meets one, and `lift.rs` turns it into a node of the
//! `lowtide-tile` crate. `sweep.rs` runs the nodes. A deferred tensor becomes an ordinary one, in
//! place, as soon as anything else needs its memory.

mod backward;
mod cache;
mod checksum;
mod deferred;
mod entry;
mod extensions;
mod job;
mod kernels;
mod leaves;
mod lift;
mod losses;
mod operand;
mod pending;
mod products;
mod rearrange;
mod registry;
mod rowwise;
mod saved;
mod sweep;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

pub use self::backward::Hooks;
pub use self::deferred::is_deferred;
pub use self::entry::{
    Outcome, before_function, before_op, begin_chain, has_deferred, meet_deferred,
};
pub use self::registry::Registry;
pub use self::saved::SavedRows;
pub use self::sweep::Program;
use crate::tensors::Kind;

/// PyTorch's side of a node.
pub struct TorchParts;

impl lowtide_tile::Parts for TorchParts {
    type Kind = Arc<Kind>;
    type Stored = leaves::Stored;
    type Op = kernels::Op;
    type Cache = cache::Cache;

    fn multiplies(op: &kernels::Op) -> bool {
        op.nature == kernels::Nature::Product
    }

    fn are_alike(first: &Arc<Kind>, second: &Arc<Kind>) -> bool {
        (first.dtype_address, first.device.tag) == (second.dtype_address, second.device.tag)
    }
}

type Node = lowtide_tile::Node<TorchParts>;
type Graph = lowtide_tile::Graph<TorchParts>;
type Schedule = lowtide_tile::Schedule<TorchParts>;

/// Mirrors `lowtide._torch.deferred.Bindings`.
#[derive(FromPyObject)]
pub struct Bindings {
    pub deferred_type: Py<PyAny>,
    /// The dispatch keys that send a tensor's ops to its class.
    pub handler_keys: u64,
    pub mode: Py<PyAny>,
    pub aten: Py<PyAny>,
    pub guard: Py<PyAny>,
    pub hollow: Py<PyAny>,
    pub number_rows: Py<PyAny>,
    pub copy_rows: Py<PyAny>,
    pub skew: Py<PyAny>,
    pub sum_type: Py<PyAny>,
    pub new_total: Py<PyAny>,
    pub add_rows: Py<PyAny>,
    pub add_product: Py<PyAny>,
    pub logsumexp_of_pair: Py<PyAny>,
    pub nll_of_rows: Py<PyAny>,
    pub explain: Py<PyAny>,
}

/// No Python code runs under these locks, and what could run some is dropped after them.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyo3::pymodule(submodule, name = "tiles")]
pub mod exports {
    #[pymodule_export]
    use super::backward::dispatch_in_node;
    #[pymodule_export]
    use super::entry::{dispatch, make_whole};
}
