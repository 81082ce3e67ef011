//! The address range of the pool, and the system calls that map its pages.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::sync::OnceLock;

use crate::arena::Pages;

pub(crate) fn page_size() -> usize {
    // SAFETY: it only reads a constant.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(1 << 16)
}

static SPAN: OnceLock<Range<usize>> = OnceLock::new();

/// Whether `address` belongs to the pool. It takes no lock.
pub(crate) fn contains(address: usize) -> bool {
    SPAN.get().is_some_and(|span| span.contains(&address))
}

/// The pages of the pool's range.
pub(crate) struct System(());

impl System {
    /// Sets aside addresses, which cost no memory until they are mapped. Only one call succeeds.
    pub fn reserve() -> Option<(System, Range<usize>)> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is writable.
        unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
        // Under `ulimit -v`, addresses are as scarce as memory.
        if limit.rlim_cur != libc::RLIM_INFINITY || SPAN.get().is_some() {
            return None;
        }
        let mut lengths = [40, 36].into_iter().filter_map(|bits| 1usize.checked_shl(bits));
        // SAFETY: without MAP_FIXED, no existing mapping is touched.
        let span = lengths.find_map(|len| unsafe { inaccessible(0..len, 0) })?;
        SPAN.set(span.clone()).ok().map(|()| (System(()), span))
    }
}

impl Pages for System {
    fn map(&mut self, range: Range<usize>) -> bool {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the arena passes only free ranges of its own span.
        unsafe { libc::mprotect(range.start as *mut c_void, range.len(), access) == 0 }
    }

    fn unmap(&mut self, range: Range<usize>) -> bool {
        // SAFETY: as in `map`.
        unsafe { inaccessible(range, libc::MAP_FIXED).is_some() }
    }
}

/// # Safety
/// With `MAP_FIXED`, nothing may be using `range`.
unsafe fn inaccessible(range: Range<usize>, flags: i32) -> Option<Range<usize>> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let (at, len) = (range.start as *mut c_void, range.len());
    // SAFETY: the caller vouches for the range.
    let start = unsafe { libc::mmap(at, len, libc::PROT_NONE, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| start as usize..start as usize + len)
}
