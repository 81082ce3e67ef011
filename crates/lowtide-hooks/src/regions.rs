//! The process's address space, as Linux lists it.
#![allow(unsafe_code)]

use std::ops::Range;

pub(crate) struct Region {
    pub addresses: Range<usize>,
    pub is_writable: bool,
    pub is_executable: bool,
    /// It shows a file, and writes to it reach nobody else.
    is_private_file: bool,
}

/// There are none on other systems.
pub(crate) fn regions() -> Vec<Region> {
    let region = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let (range, rights, inode) =
            (words.first()?.split_once('-')?, words.get(1)?, words.get(4)?);
        let [start, end] = [range.0, range.1].map(|it| usize::from_str_radix(it, 16).ok());
        Some(Region {
            addresses: start?..end?,
            is_writable: rights.contains('w'),
            is_executable: rights.contains('x'),
            is_private_file: rights.contains('p') && *inode != "0",
        })
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(region).collect()
}

/// Where files are mapped copy-on-write, as safetensors and `torch.load(mmap=True)` do it.
pub fn loaded_files() -> Vec<Range<usize>> {
    regions().into_iter().filter(|it| it.is_private_file).map(|it| it.addresses).collect()
}

/// Gives up the whole pages among these bytes of such a file. Its other tensors keep it mapped.
///
/// # Safety
/// Nothing may read them again.
pub unsafe fn discard_loaded(bytes: Range<usize>) {
    #[cfg(target_os = "linux")]
    {
        let page = crate::pages::page_size();
        let (start, end) = (bytes.start.next_multiple_of(page), bytes.end / page * page);
        // SAFETY: the caller has given them up.
        unsafe { libc::madvise(start as _, end.saturating_sub(start), libc::MADV_DONTNEED) };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = bytes;
}
