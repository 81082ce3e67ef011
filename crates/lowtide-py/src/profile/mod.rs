//! The bindings of `lowtide._native.profile`.

mod budgets;
mod emulator;
mod modules;
mod observer;
mod profiler;
mod recording;
mod stack;

pub use budgets::{note_recorded, note_step, watch_replay};

#[pyo3::pymodule(submodule, name = "profile")]
pub mod exports {
    #[pymodule_export]
    use super::emulator::{Emulator, autocast_rule};
    #[pymodule_export]
    use super::profiler::{Profiler, hook_ops};
    #[pymodule_export]
    use super::recording::{Recording, Usage};

    #[pymodule_export]
    const HISTORY_EVENTS: usize = lowtide_profile::HISTORY_EVENTS;
}
