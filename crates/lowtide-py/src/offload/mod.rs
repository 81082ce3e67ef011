//! Offloading, as PyTorch does it. `lowtide-budget` decides what moves and when.

mod checks;
mod finder;
mod gradients;
mod lending;
mod mover;
mod outlet;
mod shelved;
mod storages;
mod update;

pub use gradients::GradientHooks;
pub use lending::{before_write, copy_for_tiles, for_formula, offloaded_bytes, with_copies};
pub use mover::{Lent, TorchMover};
pub use outlet::{
    Outlet, set_last_obstacle, spill_on_this_thread, spill_outside_steps, tell_of_obstacle,
};
use pyo3::prelude::*;
pub use shelved::Shelved;
pub use storages::skew_of;
pub use update::begin_update;

/// Mirrors `lowtide._torch.transfers.Bindings`.
#[derive(FromPyObject)]
pub struct Bindings {
    over: Py<PyAny>,
    allocate: Py<PyAny>,
    copy: Py<PyAny>,
    start: Py<PyAny>,
    synchronize: Py<PyAny>,
    find_movable: Py<PyAny>,
    live_nodes: Py<PyAny>,
    find_saved: Py<PyAny>,
    movable_gradient: Py<PyAny>,
    is_safe_point: Py<PyAny>,
    after_moves: Py<PyAny>,
    is_capturing: Py<PyAny>,
}

/// Offloading's part of `lowtide._native`.
#[pymodule(name = "offload")]
pub mod exports {
    #[pymodule_export]
    use super::outlet::{hook_spilling, is_in_use, is_offloaded};
    #[pymodule_export]
    use super::storages::recognise_storages;
    #[pymodule_export]
    use super::update::{end_update, runs_of};
}
