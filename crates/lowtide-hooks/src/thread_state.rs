//! Reads and switches what PyTorch keeps for each thread. Through Python, each of these takes
//! about as long as a small op, and the recorder needs several for every op.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::OnceLock;

/// `at::impl::TorchFunctionDisabledState::ALL_DISABLED`.
const ALL_DISABLED: c_int = 2;

/// A thread's included and excluded dispatch keys, as `c10::impl::PODLocalDispatchKeySet` has them.
/// Each set is stored XOR its default.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ThreadsKeys {
    pub(crate) included: u64,
    pub(crate) excluded: u64,
}

/// PyTorch's own functions for it. None of them throws.
pub struct ThreadState {
    keys: fn() -> *mut ThreadsKeys,
    next_node: extern "C" fn() -> u64,
    is_grad_enabled: extern "C" fn() -> bool,
    graph_task: extern "C" fn() -> c_int,
    mode_count: extern "C" fn() -> i64,
    has_function_mode: extern "C" fn() -> bool,
    overrides: extern "C" fn() -> c_int,
    set_overrides: extern "C" fn(c_int),
}

static STATE: OnceLock<ThreadState> = OnceLock::new();

/// `None` until the dispatcher is hooked, or if this PyTorch lacks one of the functions.
pub fn thread_state() -> Option<&'static ThreadState> {
    STATE.get()
}

#[cfg(target_os = "linux")]
pub(crate) fn find(
    (c10, aten): (&crate::hook::Library, &crate::hook::Library),
    keys: fn() -> *mut ThreadsKeys,
) -> Result<(), crate::HookError> {
    use std::mem::transmute;
    // SAFETY: the mangled names and PyTorch's headers give these signatures.
    #[allow(clippy::missing_transmute_annotations)]
    let state = unsafe {
        ThreadState {
            keys,
            next_node: transmute(aten.find(c"_ZN2at15sequence_number4peekEv")?),
            is_grad_enabled: transmute(c10.find(c"_ZN3c108GradMode10is_enabledEv")?),
            graph_task: transmute(aten.find(c"_ZN5torch8autograd25get_current_graph_task_idEv")?),
            mode_count: transmute(c10.find(c"_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv")?),
            has_function_mode: transmute(aten.find(c"_ZN2at4impl27torch_function_mode_enabledEv")?),
            overrides: transmute(
                aten.find(c"_ZN2at4impl22PythonTorchFunctionTLS18get_disabled_stateEv")?,
            ),
            set_overrides: transmute(aten.find(
                c"_ZN2at4impl22PythonTorchFunctionTLS18set_disabled_stateENS0_26TorchFunctionDisabledStateE",
            )?),
        }
    };
    STATE.get_or_init(|| state);
    Ok(())
}

/// Undoes a switch, also in a panic.
pub(crate) struct Undo<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl ThreadState {
    /// The sequence number of the newest autograd node.
    pub fn newest_node(&self) -> u64 {
        (self.next_node)().saturating_sub(1)
    }

    /// `torch.is_grad_enabled()`.
    pub fn is_grad_enabled(&self) -> bool {
        (self.is_grad_enabled)()
    }

    /// The id of the running backward, or -1.
    pub fn graph_task(&self) -> i64 {
        (self.graph_task)().into()
    }

    /// How many dispatch modes are on.
    pub fn mode_count(&self) -> usize {
        (self.mode_count)() as usize
    }

    /// Whether a `__torch_function__` mode is on.
    pub fn has_function_mode(&self) -> bool {
        (self.has_function_mode)()
    }

    /// The present dispatch keys.
    pub fn keys(&self) -> ThreadsKeys {
        // SAFETY: the variable is this thread's.
        unsafe { (self.keys)().read() }
    }

    /// Runs `work` under `keys`.
    pub fn with_keys<T>(&self, keys: ThreadsKeys, work: impl FnOnce() -> T) -> T {
        let place = (self.keys)();
        // SAFETY: as above.
        let before = unsafe { place.replace(keys) };
        // SAFETY: as above.
        let _undo = Undo(|| unsafe { place.write(before) });
        work()
    }

    /// Runs `work` without `__torch_function__`.
    pub fn without_overrides<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = (self.overrides)();
        (self.set_overrides)(ALL_DISABLED);
        let _undo = Undo(|| (self.set_overrides)(before));
        work()
    }
}
