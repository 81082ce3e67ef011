//! Takes ops past the recorder without a call into Python, which costs more than most ops do.
//!
//! The recorder has no interest in views, nor in any op of an iteration that is known to fit. For
//! the length of such an op, the keys that lead to modes are taken from the thread. The recorder
//! stays on its stack, so a subclass's own keys still reach it, and compiled code's guards hold.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::sync::{OnceLock, Weak};

use lowtide_units::Bytes;

use crate::dispatcher::{self, Modes};
use crate::gauge::GAUGES;
use crate::hook::Library;
use crate::{Bypass, Device, HookError, ThreadState, thread_state};

const LEAVE_GUARD: &CStr = c"_ZN3c104impl23ExcludeDispatchKeyGuardD1Ev";
/// A name spells out its signature, which has to suit `bypass.cpp`. That has room for 16.
const VIEWS: [&CStr; 13] = [
    c"_ZN2at4_ops12_unsafe_view4callERKNS_6TensorEN3c108ArrayRefINS5_6SymIntEEE",
    c"_ZN2at4_ops14_reshape_alias4callERKNS_6TensorEN3c108ArrayRefINS5_6SymIntEEES8_",
    c"_ZN2at4_ops5alias4callERKNS_6TensorE",
    c"_ZN2at4_ops6detach4callERKNS_6TensorE",
    c"_ZN2at4_ops6expand4callERKNS_6TensorEN3c108ArrayRefINS5_6SymIntEEEb",
    c"_ZN2at4_ops7permute4callERKNS_6TensorEN3c108ArrayRefIlEE",
    c"_ZN2at4_ops10select_int4callERKNS_6TensorElN3c106SymIntE",
    c"_ZN2at4_ops12slice_Tensor4callERKNS_6TensorElSt8optionalIN3c106SymIntEES8_S7_",
    c"_ZN2at4_ops11squeeze_dim4callERKNS_6TensorEl",
    c"_ZN2at4_ops1t4callERKNS_6TensorE",
    c"_ZN2at4_ops13transpose_int4callERKNS_6TensorEll",
    c"_ZN2at4_ops9unsqueeze4callERKNS_6TensorEl",
    c"_ZN2at4_ops4view4callERKNS_6TensorEN3c108ArrayRefINS5_6SymIntEEE",
];

struct Hook {
    bypass: Bypass,
    state: &'static ThreadState,
    leave_guard: unsafe extern "C-unwind" fn(*mut c_void),
}

static HOOK: OnceLock<Hook> = OnceLock::new();
static DONE: OnceLock<Result<(), HookError>> = OnceLock::new();

/// An iteration whose ops go past the recorder for as long as its memory is as expected.
struct Course {
    device: Device,
    first_node: u64,
    /// How many requests had been spilled when it began. One more is growth that no gauge sees.
    spills: u64,
    /// The most bytes in use for each autograd node from the first on. It ends with their owner.
    levels: Weak<[Bytes]>,
}

thread_local!(static COURSE: RefCell<Option<Course>> = const { RefCell::new(None) });

unsafe extern "C" {
    fn lowtide_wrap_view(index: usize, real: *mut c_void) -> *const c_void;
}

impl Hook {
    fn is_alone(&self, modes: &Modes) -> bool {
        modes.only_class() == Some(self.bypass.class)
    }
}

#[unsafe(no_mangle)]
extern "C" fn lowtide_before_view() -> bool {
    let Some((hook, modes)) = HOOK.get().zip(dispatcher::modes()) else { return false };
    let is_taken = modes.are_reached(hook.bypass.keys) && hook.is_alone(&modes);
    if is_taken {
        modes.include(hook.bypass.keys, false);
    }
    is_taken
}

#[unsafe(no_mangle)]
extern "C" fn lowtide_after_view() {
    if let Some((hook, modes)) = HOOK.get().zip(dispatcher::modes()) {
        modes.include(hook.bypass.keys, true);
        (hook.bypass.note_view)(hook.state.newest_node());
    }
}

impl Course {
    fn is_as_expected(&self, hook: &Hook) -> bool {
        let index = hook.state.newest_node().checked_sub(self.first_node);
        let level = index
            .zip(self.levels.upgrade())
            .and_then(|(index, levels)| levels.get(index as usize).copied());
        crate::spill::count() == self.spills
            && level.is_some_and(|level| Bytes(GAUGES.lock().in_use(self.device)) <= level)
    }
}

/// Does `work` if this thread has a course and a mode.
fn on_course(work: impl FnOnce(&Course, &Hook, Modes)) {
    let _ = COURSE.try_with(|course| {
        let course = course.try_borrow().ok()?;
        let (course, hook, modes) = (course.as_ref()?, HOOK.get()?, dispatcher::modes()?);
        modes.are_on().then(|| work(course, hook, modes))
    });
}

/// PyTorch is about to give up the interpreter's lock, as for an op, or has just taken it back.
///
/// These calls do not come in pairs, since a callback into Python also ends with the former. So
/// each sets the keys afresh, and between Python's ops they are always as PyTorch has them.
pub(crate) fn note_lock(is_released: bool) {
    on_course(|course, hook, modes| {
        let is_taken = is_released && hook.is_alone(&modes) && course.is_as_expected(hook);
        modes.include(hook.bypass.keys, !is_taken);
    });
}

/// One call from Python may run many ops, as TorchScript does. Each ends by leaving a guard that
/// has kept autograd from its kernel.
unsafe extern "C-unwind" fn leave_guard(guard: *mut c_void) {
    // SAFETY: the real function gets its caller's argument.
    unsafe { (HOOK.wait().leave_guard)(guard) };
    on_course(|course, hook, modes| {
        if !modes.is_excluded(hook.bypass.autograd) && !course.is_as_expected(hook) {
            modes.include(hook.bypass.keys, true);
        }
    });
}

/// From now on, views go past the recorder where it is a thread's only mode. It takes
/// [`crate::hook_dispatcher`], and only the first call counts.
pub fn hook_views(bypass: Bypass) -> Result<(), HookError> {
    let install = || {
        let aten = Library::loaded("libtorch_cpu.so")?;
        let python = Library::loaded("libtorch_python.so")?;
        let unhooked = || HookError::Unrecognised("its dispatcher is not hooked".into());
        let state = thread_state().ok_or_else(unhooked)?;
        let real_leave = Library::loaded("libc10.so")?.find(LEAVE_GUARD)?;
        // SAFETY: the mangled names and PyTorch's headers give these signatures.
        #[allow(clippy::missing_transmute_annotations)]
        unsafe {
            let real = Hook { bypass, state, leave_guard: std::mem::transmute(real_leave) };
            HOOK.get_or_init(|| real);
            aten.redirect(LEAVE_GUARD, leave_guard as *const c_void)?;
        }
        for (index, name) in VIEWS.into_iter().enumerate() {
            let Ok(real) = aten.find(name) else { continue };
            for library in [&aten, &python] {
                // A library has no slot for a function that it does not call.
                // SAFETY: the stand-in passes on every register that the real function reads.
                let _ = unsafe { library.redirect(name, lowtide_wrap_view(index, real)) };
            }
        }
        Ok(())
    };
    DONE.get_or_init(install).clone()
}

/// This thread's ops go past the recorder for as long as `levels` live, and the bytes in use on
/// `device` are within the one for the newest node. It takes [`hook_views`].
pub fn begin_bypass(device: Device, first_node: u64, levels: Weak<[Bytes]>) {
    if DONE.get().is_some_and(Result::is_ok) && crate::hook_interpreter_lock().is_ok() {
        COURSE.set(Some(Course { device, first_node, spills: crate::spill::count(), levels }));
    }
}

/// Comes when the recorder has left this thread.
pub fn end_bypass() {
    COURSE.set(None);
}
