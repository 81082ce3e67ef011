//! Hooks on the way from a random kernel to its device's default generator.
//!
//! Every thread shares that generator, so a replay must not rewind it. The hooks give the replaying
//! thread a generator of its own, and tell whether another thread drew while an op first ran.
#![allow(unsafe_code)]

use std::cell::Cell;

use crate::threads::{Log, millis};

/// A thread takes its numbers a moment after it has passed the hook. That is over by this time.
const DRAW_MILLIS: u64 = 100;

/// Which default generator.
#[derive(Clone, Copy, Debug)]
pub enum Generator {
    /// The host's.
    Cpu,
    /// That of any CUDA device.
    Cuda,
}

static LOGS: [Log; 2] = [const { Log::new() }; 2];

thread_local! {
    static OWN_DRAWS: Cell<u64> = const { Cell::new(0) };
    /// Each is an `at::Generator`, which is just a pointer, or 0.
    static STAND_INS: [Cell<usize>; 2] = const { [Cell::new(0), Cell::new(0)] };
}

/// Who has drawn from a generator since [`Generator::watch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drawn {
    /// This thread has not.
    Nothing,
    /// Only this thread has, so its numbers follow from the generator's earlier state.
    Alone,
    /// This thread has, and another may have come first.
    WithOthers,
}

/// See [`Generator::watch`].
#[derive(Clone, Copy, Debug)]
pub struct DrawWatch {
    generator: Generator,
    own_draws: u64,
    since: u64,
}

impl DrawWatch {
    /// Ask on the thread that began to watch.
    pub fn drawn(self) -> Drawn {
        if OWN_DRAWS.get() == self.own_draws {
            Drawn::Nothing
        } else if LOGS[self.generator as usize].last_by_others() + DRAW_MILLIS < self.since {
            Drawn::Alone
        } else {
            Drawn::WithOthers
        }
    }
}

impl Generator {
    /// Comes before the generator's state is copied, and an op is run.
    pub fn watch(self) -> DrawWatch {
        DrawWatch { generator: self, own_draws: OWN_DRAWS.get(), since: millis() }
    }

    /// During `work`, this thread's kernels draw from `stand_in` instead.
    ///
    /// # Safety
    /// `stand_in` must be the address of a `GeneratorImpl` of this kind that outlives `work`.
    pub unsafe fn replaced_by<T>(self, stand_in: usize, work: impl FnOnce() -> T) -> T {
        /// Also in a panic.
        struct Undo(Generator, usize);

        impl Drop for Undo {
            fn drop(&mut self) {
                STAND_INS.with(|all| all[self.0 as usize].set(self.1));
            }
        }

        let _undo = Undo(self, STAND_INS.with(|all| all[self as usize].replace(stand_in)));
        work()
    }

    /// Always fails on this operating system.
    #[cfg(not(target_os = "linux"))]
    pub fn hook(self) -> Result<(), crate::HookError> {
        Err(crate::HookError::Unsupported)
    }

    /// What the hook returns in place of the default generator, if anything.
    fn on_draw(self) -> Option<*const usize> {
        let stand_in = STAND_INS.with(|all| {
            let cell = &all[self as usize];
            (cell.get() != 0).then_some(cell.as_ptr().cast_const())
        });
        if stand_in.is_none() {
            OWN_DRAWS.set(OWN_DRAWS.get() + 1);
            LOGS[self as usize].note();
        }
        stand_in
    }
}

#[cfg(target_os = "linux")]
mod hooks {
    use std::ffi::{CStr, c_void};
    use std::sync::OnceLock;

    use super::Generator;
    use crate::HookError;
    use crate::hook::Library;

    const CPU: &CStr = c"_ZN2at6detail22getDefaultCPUGeneratorEv";
    const CUDA: &CStr = c"_ZN2at4cuda6detail23getDefaultCUDAGeneratorEa";

    type GetCpu = unsafe extern "C-unwind" fn() -> *const usize;
    type GetCuda = unsafe extern "C-unwind" fn(i8) -> *const usize;

    static REAL_CPU: OnceLock<GetCpu> = OnceLock::new();
    static REAL_CUDA: OnceLock<GetCuda> = OnceLock::new();

    unsafe extern "C-unwind" fn get_cpu() -> *const usize {
        let stand_in = Generator::Cpu.on_draw();
        // SAFETY: this is the call that was asked for.
        stand_in.unwrap_or_else(|| unsafe { REAL_CPU.wait()() })
    }

    unsafe extern "C-unwind" fn get_cuda(index: i8) -> *const usize {
        let stand_in = Generator::Cuda.on_draw();
        // SAFETY: this is the call that was asked for.
        stand_in.unwrap_or_else(|| unsafe { REAL_CUDA.wait()(index) })
    }

    impl Generator {
        /// Installs the hook for the life of the process.
        pub fn hook(self) -> Result<(), HookError> {
            static DONE: [OnceLock<Result<(), HookError>>; 2] = [const { OnceLock::new() }; 2];
            DONE[self as usize].get_or_init(|| self.install()).clone()
        }

        fn install(self) -> Result<(), HookError> {
            // SAFETY: the mangled names and PyTorch's headers give these signatures.
            unsafe {
                match self {
                    Generator::Cpu => {
                        let library = Library::loaded("libtorch_cpu.so")?;
                        let real = std::mem::transmute::<*mut c_void, GetCpu>(library.find(CPU)?);
                        REAL_CPU.get_or_init(|| real);
                        library.redirect(CPU, get_cpu as *const c_void)
                    }
                    Generator::Cuda => {
                        let library = Library::loaded("libtorch_cuda.so")?;
                        let real = std::mem::transmute::<*mut c_void, GetCuda>(library.find(CUDA)?);
                        REAL_CUDA.get_or_init(|| real);
                        library.redirect(CUDA, get_cuda as *const c_void)
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_who_drew() {
        let draw = || assert!(Generator::Cpu.on_draw().is_none());
        let watch = Generator::Cpu.watch();
        assert_eq!(watch.drawn(), Drawn::Nothing);
        draw();
        assert_eq!(watch.drawn(), Drawn::Alone);
        std::thread::spawn(draw).join().unwrap();
        assert_eq!(watch.drawn(), Drawn::WithOthers);
        draw();
        assert_eq!(watch.drawn(), Drawn::WithOthers);
    }
}
