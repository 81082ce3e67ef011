//! Files that stand in for the CPU's memory.
//!
//! Any code may touch a mapped page, which then counts as the process's own. So a thread takes the
//! pages out of the process whenever a few have gathered. That is safe at any moment: they stay in
//! the page cache, which the system writes out and reuses when it needs the memory.
#![allow(unsafe_code)]

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use lowtide_text::Obstacle;
use lowtide_units::Bytes;
use memmap2::MmapRaw;

use crate::tiers::TIERS;

const MOST_RESIDENT: u64 = 16 << 20;
const PAUSE: Duration = Duration::from_millis(3);

pub(crate) struct Mapping {
    pages: MmapRaw,
}

impl Mapping {
    pub fn new(folder: &Path, len: u64) -> Result<Mapping, Obstacle> {
        let file = crate::disk::new_file(folder)?;
        crate::disk::lengthen(folder, &file, Bytes(len))?;
        let pages = MmapRaw::map_raw(&file).map_err(|it| crate::disk::failure(folder, it))?;
        Ok(Mapping { pages })
    }

    pub fn address(&self) -> u64 {
        self.pages.as_ptr() as u64
    }

    /// The file goes on changing after a fork, so the new process must not see it at all.
    pub fn close_to_child(&self) {
        #[cfg(target_os = "linux")]
        // SAFETY: it changes only the rights to this very mapping.
        unsafe {
            libc::mprotect(self.pages.as_mut_ptr().cast(), self.pages.len(), libc::PROT_NONE);
            crate::signals::explain_faults();
        }
    }

    pub fn contains(&self, address: u64) -> bool {
        (self.address()..self.address() + self.pages.len() as u64).contains(&address)
    }

    fn trim(&self) {
        #[cfg(unix)]
        // SAFETY: the mapping is shared, so no byte changes.
        let _ = unsafe { self.pages.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}

/// Has the system start to read these bytes of a mapped file, unless it has them.
pub fn read_ahead(address: usize, bytes: Bytes) {
    #[cfg(target_os = "linux")]
    {
        let skew = address % crate::pages::page_size();
        // SAFETY: this advice changes no byte, wherever it points.
        unsafe {
            libc::madvise((address - skew) as _, bytes.0 as usize + skew, libc::MADV_WILLNEED)
        };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (address, bytes);
}

/// The bytes of files that are mapped into this process now.
fn resident() -> Option<u64> {
    let figures = std::fs::read_to_string("/proc/self/statm").ok()?;
    Some(figures.split(' ').nth(2)?.parse::<u64>().ok()? * 4096)
}

/// Starts the thread, which lives for as long as there is a mapping.
pub(crate) fn start_trimming() {
    static IS_RUNNING: AtomicBool = AtomicBool::new(false);
    let trim = || {
        let mut least = 0;
        while let Some(now) = resident() {
            let tiers = TIERS.lock();
            let mappings = tiers.mappings();
            if mappings.is_empty() {
                // Under the lock, so that the next mapping finds it stopped.
                return IS_RUNNING.store(false, SeqCst);
            }
            drop(tiers);
            least = least.min(now);
            if now > least + MOST_RESIDENT {
                mappings.iter().for_each(|it| it.trim());
                least = resident().unwrap_or(now);
            }
            drop(mappings);
            std::thread::sleep(PAUSE);
        }
    };
    if !IS_RUNNING.swap(true, SeqCst) {
        let spawned = std::thread::Builder::new().name("lowtide-disk".into()).spawn(trim);
        IS_RUNNING.fetch_and(spawned.is_ok(), SeqCst);
    }
}
