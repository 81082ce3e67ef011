//! The Python extension. It reads tensors, hands facts to the tape and calls ops again.
//!
//! It does not link against PyTorch: `lowtide._torch` passes in every function that it calls.

mod arguments;
mod audit;
mod autograd;
mod backend;
mod backend_state;
mod budget;
mod buffer;
mod bypass;
mod bytes;
mod check;
mod checksums;
mod chunks;
mod cli;
mod custom;
mod devices;
mod dispatch;
mod errors;
mod failures;
mod files;
mod fp8;
mod guard;
mod handle;
mod header;
mod hooks;
mod internals;
mod interner;
mod interrupts;
mod launch;
mod makers;
mod meters;
mod norms;
mod offload;
mod operators;
mod originals;
mod profile;
mod randomness;
mod recorder;
mod refusals;
mod searches;
mod shared;
mod sites;
mod streams;
mod subclasses;
mod tensors;
mod tiles;
mod torch;
mod updates;
mod versions;

/// lowtide's engine. Nothing here is public API.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::audit::exports as audit;
    #[pymodule_export]
    use crate::backend_state::flushes_denormals;
    #[pymodule_export]
    use crate::budget::{BudgetState, Choice, StepReport};
    #[pymodule_export]
    use crate::bypass::bypass_views;
    #[pymodule_export]
    use crate::check::exports as check;
    #[pymodule_export]
    use crate::checksums::digest_plan;
    #[pymodule_export]
    use crate::chunks::{ChunkReport, ChunkedCall, Chunker};
    #[pymodule_export]
    use crate::cli::{Progress, demo_table, parse_command_line};
    #[pymodule_export]
    use crate::devices::blas_workspace;
    #[pymodule_export]
    use crate::files::exports as files;
    #[pymodule_export]
    use crate::fp8::exports as fp8;
    #[pymodule_export]
    use crate::handle::Handle;
    #[pymodule_export]
    use crate::hooks::{
        Getter, PoolHandle, adopt, as_dispatched, available_memory, cached_bytes, disown,
        hide_modes, hook_cpu, hook_cuda, hook_generator, hook_pool, hook_threads, set_poison,
        set_uncounted,
    };
    #[pymodule_export]
    use crate::interrupts::Uninterrupted;
    #[pymodule_export]
    use crate::launch::{report_obstacle, report_path};
    #[pymodule_export]
    use crate::meters::{Sampler, Watch};
    #[pymodule_export]
    use crate::offload::exports as offload;
    #[pymodule_export]
    use crate::operators::compiled_obstacle;
    #[pymodule_export]
    use crate::originals::{announce_saving, break_cycles, forget_last_op};
    #[pymodule_export]
    use crate::profile::exports as profile;
    #[pymodule_export]
    use crate::recorder::Recorder;
    #[pymodule_export]
    use crate::refusals::hook_refusals;
    #[pymodule_export]
    use crate::tiles::exports as tiles;
    #[pymodule_export]
    use crate::torch::bind;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const WIDEST_ROW: u64 = lowtide_codec::WIDEST_ROW;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        lowtide_plan::set_host(crate::searches::host);
        crate::interrupts::prepare(module.py())
    }
}
