//! Borrows the OpenMP threads that PyTorch's CPU kernels run on.
//!
//! Between two kernels they spin on their cores, so threads of our own would have to wait for them.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::sync::LazyLock;

type Work<'a> = &'a (dyn Fn() + Sync);
/// The signature of `GOMP_parallel`, which is what `#pragma omp parallel` compiles to.
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

static PARALLEL: LazyLock<Option<Parallel>> = LazyLock::new(find);

#[cfg(target_os = "linux")]
fn find() -> Option<Parallel> {
    // SAFETY: the name is a C string. GNU's, LLVM's and Intel's runtimes all give it this
    // signature, a null address becomes `None`, and PyTorch never unloads its libraries.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr());
        std::mem::transmute::<*mut c_void, Option<Parallel>>(address)
    }
}

#[cfg(not(target_os = "linux"))]
fn find() -> Option<Parallel> {
    None
}

/// A function that runs some work once on each of so many threads, if the process has OpenMP.
/// The work must not panic.
pub fn openmp_team() -> Option<fn(usize, Work<'_>)> {
    PARALLEL.and(Some(run_on_team))
}

fn run_on_team(threads: usize, mut work: Work<'_>) {
    extern "C" fn enter(work: *mut c_void) {
        // SAFETY: this is the pointer passed below, and that call waits for every thread.
        unsafe { (*work.cast::<Work<'_>>())() }
    }
    let Some(parallel) = *PARALLEL else { return work() };
    // SAFETY: `enter` reads the pointer as what it is, and the work may be shared among threads.
    unsafe { parallel(enter, (&raw mut work).cast(), threads as c_uint, 0) }
}
