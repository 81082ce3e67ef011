//! Hooks that take away the two side effects of a dispatch mode.
//!
//! Composite ops and derivative formulas ask whether any mode is on, and if so take a path that
//! rounds differently. And a mode's handler runs with every dispatch key above its own excluded,
//! so that autocast, lazy conjugation and `torch.func` no longer reach the ops inside an op.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::hook::Library;
use crate::thread_state::{self, ThreadsKeys, Undo};
use crate::{DispatchKeys, HookError};

const IS_MODE_ON: &CStr = c"_ZN3c104impl21dispatch_mode_enabledEv";
const MODE_COUNT: &CStr = c"_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv";
const MODE_AT: &CStr = c"_ZN3c104impl20TorchDispatchModeTLS12get_stack_atEl";
const EXCLUDE: &CStr = c"_ZN3c104impl23ExcludeDispatchKeyGuardC1ENS_14DispatchKeySetE";
const THREADS_KEYS: &CStr = c"_ZN3c104impl26raw_local_dispatch_key_setE";

/// The head of a Python object, in every build that has a global lock.
#[repr(C)]
struct PythonObject {
    references: isize,
    class: usize,
}

struct Real {
    is_mode_on: unsafe extern "C-unwind" fn() -> bool,
    mode_count: unsafe extern "C-unwind" fn() -> i64,
    /// A reference to a `shared_ptr` to a `SafePyObject`, each of which begins with its pointer.
    mode_at: unsafe extern "C-unwind" fn(i64) -> *const *const *const PythonObject,
    exclude: unsafe extern "C-unwind" fn(*mut c_void, u64),
    library: Library,
    keys: DispatchKeys,
}

static REAL: OnceLock<Real> = OnceLock::new();
static HIDDEN_CLASSES: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];

thread_local! {
    static KEYS: Cell<*mut ThreadsKeys> = const { Cell::new(std::ptr::null_mut()) };
    /// What was excluded before the dispatcher last made way for a handler.
    static BEFORE_HANDLER: Cell<Option<u64>> = const { Cell::new(None) };
}

impl Real {
    fn threads_keys(&self) -> *mut ThreadsKeys {
        if KEYS.get().is_null() {
            // `dlsym` gives the calling thread's copy of a thread-local variable.
            KEYS.set(self.library.find(THREADS_KEYS).expect("it was found before").cast());
        }
        KEYS.get()
    }

    /// The word that holds this thread's excluded keys.
    fn excluded(&self) -> *mut u64 {
        // SAFETY: the variable lives as long as the thread.
        unsafe { &raw mut (*self.threads_keys()).excluded }
    }
}

/// This thread's modes. No key that leads to them is in either of the default sets.
pub(crate) struct Modes {
    real: &'static Real,
    keys: *mut ThreadsKeys,
}

/// `None` unless the dispatcher is hooked.
pub(crate) fn modes() -> Option<Modes> {
    REAL.get().map(|real| Modes { real, keys: real.threads_keys() })
}

impl Modes {
    pub fn are_on(&self) -> bool {
        // SAFETY: it reads the calling thread's own stack of modes.
        unsafe { (self.real.mode_count)() > 0 }
    }

    /// The address of the class of the one mode, unless there are none or several.
    pub fn only_class(&self) -> Option<usize> {
        // SAFETY: as above, and the stack keeps the mode alive.
        unsafe { ((self.real.mode_count)() == 1).then(|| (***(self.real.mode_at)(0)).class) }
    }

    /// Whether all of `keys` are included, and none is excluded.
    pub fn are_reached(&self, keys: u64) -> bool {
        // SAFETY: the variable is this thread's.
        let ThreadsKeys { included, excluded } = unsafe { self.keys.read() };
        included & !excluded & keys == keys
    }

    pub fn is_excluded(&self, keys: u64) -> bool {
        // SAFETY: as above.
        unsafe { (*self.keys).excluded & keys != 0 }
    }

    pub fn include(&self, keys: u64, is_included: bool) {
        // SAFETY: as above.
        let included = unsafe { &mut (*self.keys).included };
        *included = if is_included { *included | keys } else { *included & !keys };
    }
}

unsafe extern "C-unwind" fn is_mode_on() -> bool {
    let real = REAL.wait();
    // SAFETY: these read the calling thread's own stack of modes, which keeps each of them alive.
    unsafe {
        let is_hidden = |index| {
            let class = (***(real.mode_at)(index)).class;
            HIDDEN_CLASSES.iter().any(|hidden| hidden.load(Relaxed) == class)
        };
        (real.is_mode_on)() && !(0..(real.mode_count)()).all(is_hidden)
    }
}

unsafe extern "C-unwind" fn exclude(guard: *mut c_void, keys: u64) {
    let real = REAL.wait();
    // SAFETY: the word is this thread's, and the real function gets its caller's arguments.
    unsafe {
        if keys & real.keys.only_for_handlers != 0 {
            BEFORE_HANDLER.set(Some(*real.excluded()));
        }
        (real.exclude)(guard, keys);
    }
}

/// Installs both hooks. They change nothing until [`hide_modes`] or [`as_dispatched`] is called.
pub fn hook_dispatcher(keys: DispatchKeys) -> Result<(), HookError> {
    static DONE: OnceLock<Result<(), HookError>> = OnceLock::new();
    let install = || {
        let (library, aten) = (Library::loaded("libc10.so")?, Library::loaded("libtorch_cpu.so")?);
        library.find(THREADS_KEYS)?;
        // SAFETY: the mangled names and PyTorch's headers give these signatures.
        #[allow(clippy::missing_transmute_annotations)]
        unsafe {
            let real = Real {
                is_mode_on: std::mem::transmute(library.find(IS_MODE_ON)?),
                mode_count: std::mem::transmute(library.find(MODE_COUNT)?),
                mode_at: std::mem::transmute(library.find(MODE_AT)?),
                exclude: std::mem::transmute(library.find(EXCLUDE)?),
                library,
                keys,
            };
            let real = REAL.get_or_init(|| real);
            thread_state::find((&real.library, &aten), || REAL.wait().threads_keys())?;
            aten.redirect(EXCLUDE, exclude as *const c_void)?;
            aten.redirect(IS_MODE_ON, is_mode_on as *const c_void)
        }
    };
    DONE.get_or_init(install).clone()
}

/// While a thread's only modes are of such classes, ATen is told that it has none. `class` is the
/// address of a Python class that is never freed. Returns false if there are too many.
pub fn hide_modes(class: usize) -> bool {
    HIDDEN_CLASSES.iter().any(|slot| {
        slot.compare_exchange(0, class, Relaxed, Relaxed)
            .map_or_else(|taken| taken == class, |_| true)
    })
}

/// For a mode's handler: runs `work` with the keys that the op's kernel would have had without the
/// mode, and tells it whether that was possible.
pub fn as_dispatched<T>(work: impl FnOnce(bool) -> T) -> T {
    let (Some(real), Some(before)) = (REAL.get(), BEFORE_HANDLER.take()) else {
        return work(false);
    };
    let word = real.excluded();
    // SAFETY: the word is this thread's.
    let handlers = unsafe { *word };
    // SAFETY: as above.
    let _undo = Undo(move || unsafe { word.write(handlers) });
    // PyTorch also calls handlers directly, and what was noted is then left from another op.
    let is_from_dispatcher = handlers & real.keys.only_for_handlers != 0;
    // A mode beneath would exclude them all again.
    // SAFETY: it reads this thread's own stack of modes, which ours has left.
    if !is_from_dispatcher || unsafe { (real.mode_count)() } > 0 {
        return work(false);
    }
    let restored = real.keys.restored;
    // SAFETY: the word is this thread's.
    unsafe { *word = handlers & !restored | before & restored };
    work(true)
}
