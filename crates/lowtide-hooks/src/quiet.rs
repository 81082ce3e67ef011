//! Keeps the CUDA allocator from logging each time that the device is full.
//!
//! A budget answers most refusals, and a large model meets hundreds as it loads. One that is not
//! answered raises an error with the same facts.
#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use spin::mutex::SpinMutex;

use crate::hook::Library;

/// Two of c10's log levels. The first is its default; a user's own level is left alone.
const WARNING: i32 = 1;
const ERROR: i32 = 2;

static LEVEL: LazyLock<Option<&AtomicI32>> = LazyLock::new(|| {
    let address = Library::loaded("libc10.so").ok()?.find(c"FLAGS_caffe2_log_level").ok()?;
    // SAFETY: it is an `int` of a library that stays loaded.
    Some(unsafe { AtomicI32::from_ptr(address.cast()) })
});

/// How many threads are in the allocator, and whether they have raised the level.
static INSIDE: SpinMutex<(usize, bool), spin::Yield> = SpinMutex::new((0, false));

/// This thread enters the allocator, or leaves it.
pub(crate) fn set_inside(is_inside: bool) {
    let Some(level) = *LEVEL else { return };
    let (threads, is_raised) = &mut *INSIDE.lock();
    if is_inside {
        *threads += 1;
        *is_raised |= level.compare_exchange(WARNING, ERROR, Relaxed, Relaxed).is_ok();
    } else {
        *threads -= 1;
        if *threads == 0 && std::mem::take(is_raised) {
            level.store(WARNING, Relaxed);
        }
    }
}
