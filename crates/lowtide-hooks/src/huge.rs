//! Huge pages for large buffers that are about to be filled.

/// From this size up, glibc maps each block afresh, and faulting it in takes longer than filling it.
#[cfg(target_os = "linux")]
const SMALLEST: usize = 32 << 20;

/// Asks for huge pages behind `buffer`, if it is large. It is only advice, and changes no byte.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub fn prefer_huge_pages(buffer: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    if buffer.len() >= SMALLEST {
        let skipped = buffer.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        let inner = &mut buffer[skipped..];
        let whole = inner.len() / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is aligned, and lies inside a buffer that we may write.
        unsafe { libc::madvise(inner.as_mut_ptr().cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

/// Does nothing on this operating system.
#[cfg(not(target_os = "linux"))]
pub fn prefer_huge_pages(_buffer: &mut [u8]) {}
