//! Tells whether other threads have lately done something that concerns this one.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

/// A thread that has begun no op for this long is idle.
const IDLE_MILLIS: u64 = 5000;

/// When something was last done. It has no lock, which a forked child might find taken.
pub(crate) struct Log {
    /// The last time, with its thread in the low 16 bits.
    last: AtomicU64,
    /// The same for any other thread than that one.
    last_other: AtomicU64,
}

/// When PyTorch was called from Python.
static OPS: Log = Log::new();
static THREADS: AtomicU16 = AtomicU16::new(1);

thread_local! {
    static THREAD: u16 = THREADS.fetch_add(1, SeqCst);
    /// How often this thread's name has been read, and whether it was one of autograd's.
    static NAMED: Cell<(u8, bool)> = const { Cell::new((0, false)) };
    static RUNNER: Runner = Runner(THREAD.with(|it| *it));
}

/// Takes a thread out of [`OPS`] when it ends.
struct Runner(u16);

impl Drop for Runner {
    fn drop(&mut self) {
        OPS.forget(self.0);
    }
}

/// Autograd's threads work while their caller waits, so they are no rivals of its forward. Each
/// gives up the interpreter's lock once before it has its name.
fn is_autograds() -> bool {
    const MOST_READINGS: u8 = 4;
    let (readings, was_autograds) = NAMED.get();
    if was_autograds || readings == MOST_READINGS {
        return was_autograds;
    }
    let is_autograds = name().starts_with(b"pt_autograd");
    NAMED.set((readings + 1, is_autograds));
    if is_autograds {
        OPS.forget(THREAD.with(|it| *it));
    }
    is_autograds
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn name() -> [u8; 16] {
    let mut name = [0; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name
}

#[cfg(not(target_os = "linux"))]
fn name() -> [u8; 16] {
    [0; 16]
}

/// Starts late enough that a time of 0 is long ago.
pub(crate) fn millis() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_millis() as u64 + 2 * IDLE_MILLIS
}

impl Log {
    pub const fn new() -> Log {
        Log { last: AtomicU64::new(0), last_other: AtomicU64::new(0) }
    }

    pub fn note(&self) {
        if is_autograds() {
            return;
        }
        let thread = THREAD.with(|it| *it);
        let before = self.last.swap(millis() << 16 | u64::from(thread), SeqCst);
        if before as u16 != thread {
            self.last_other.fetch_max(before, SeqCst);
        }
    }

    fn forget(&self, thread: u16) {
        for entry in [&self.last, &self.last_other] {
            let _ = entry.fetch_update(SeqCst, SeqCst, |it| (it as u16 == thread).then_some(0));
        }
    }

    pub fn last_by_others(&self) -> u64 {
        let thread = THREAD.with(|it| *it);
        let entries = [&self.last, &self.last_other].map(|entry| entry.load(SeqCst));
        entries.into_iter().filter(|&it| it as u16 != thread).max().unwrap_or(0) >> 16
    }
}

pub(crate) fn note_op() {
    let _ = RUNNER.try_with(|_| OPS.note());
}

/// Whether another Python thread has lately run an op. It takes [`crate::hook_interpreter_lock`].
pub fn others_run_ops() -> bool {
    let last = OPS.last_by_others();
    last > 0 && last + IDLE_MILLIS > millis()
}
