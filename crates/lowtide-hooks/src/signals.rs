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
