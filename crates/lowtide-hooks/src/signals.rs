//! The operating system's side of a signal handler.
#![allow(unsafe_code)]

/// Runs `change` and, if it succeeds, puts back what the system did on `signal` before.
///
/// Python sets its own action along with each handler, over any that a library has put there.
#[cfg(unix)]
pub fn keeping_action<T, E>(signal: i32, change: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let mut action = std::mem::MaybeUninit::uninit();
    // SAFETY: with no new action, the call only writes the present one to the place given.
    let is_known = unsafe { libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr()) } == 0;
    let changed = change()?;
    if is_known {
        // SAFETY: the call above has filled it in.
        unsafe { libc::sigaction(signal, action.as_ptr(), std::ptr::null_mut()) };
    }
    Ok(changed)
}

/// Runs `change`. Here libraries add console handlers instead, which Python leaves alone.
#[cfg(not(unix))]
pub fn keeping_action<T, E>(_: i32, change: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    change()
}

/// In a forked process, says why it ends if it touches what its parent has on disk.
#[cfg(target_os = "linux")]
pub(crate) fn explain_faults() {
    const WHY: &str = "lowtide: a forked process has touched a tensor that is offloaded to disk, \
                       which its parent goes on changing\nhelp: clone the tensor before the fork, \
                       or start the process with the \"spawn\" method\n";
    extern "C" fn on_fault(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes the facts of the fault, and these calls may be made in a handler.
        unsafe {
            let address = (*info).si_addr() as u64;
            if crate::tiers::TIERS.try_lock().is_some_and(|it| it.is_mapped(address)) {
                libc::write(libc::STDERR_FILENO, WHY.as_ptr().cast(), WHY.len());
                libc::_exit(1);
            }
            libc::raise(libc::SIGSEGV);
        }
    }
    // SAFETY: zeros are a valid action. It is used once, and the default one then ends the process.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND;
        libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut());
    }
}
