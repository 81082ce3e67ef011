//! A list of what the allocators did, kept while a profile is open.
//!
//! An allocator cannot ask Python who called: it runs without the interpreter's lock, and often
//! holds a lock of its own. So entries wait here, and the *listener* is called when their thread
//! next takes or gives up the interpreter's lock. It is then still in the same line of Python.

use std::cell::{Cell, RefCell};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::gauge::{Device, GAUGES};
use crate::nesting::Nesting;

/// What happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are addresses and sizes")]
pub enum Change {
    /// A block was handed out. `serial` counts the process's allocations.
    Alloc { address: u64, bytes: u64, serial: u64 },
    /// A block came back.
    Free { address: u64 },
    /// A request for this many bytes failed.
    Refuse { bytes: u64, serial: u64 },
    /// The allocator holds this much, or 0 if it holds only what is in use.
    Reserved(u64),
}

/// One line of the journal.
#[derive(Clone, Copy, Debug)]
pub struct Entry<D = Device> {
    /// When.
    pub at: Instant,
    /// Where.
    pub device: D,
    /// The thread's number, or 0 for one that has never run Python, such as a kernel's worker.
    pub thread: u32,
    /// What.
    pub change: Change,
}

/// Why the listener is called. It has the interpreter's lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// The thread is about to start an outermost op, and has allocated since the listener's last call.
    BeforeOp,
    /// The thread has the lock back. Allocations from this serial on were made meanwhile.
    AfterOp(u64),
}

/// It is not called from inside itself.
pub type Listener = fn(Moment);

#[derive(Clone, Copy)]
struct Thread {
    number: u32,
    has_allocated: bool,
    is_muted: bool,
}

static IS_OPEN: AtomicBool = AtomicBool::new(false);
static SERIALS: AtomicU64 = AtomicU64::new(0);
static THREADS: AtomicU32 = AtomicU32::new(0);
static LISTENER: OnceLock<Listener> = OnceLock::new();

thread_local! {
    static THREAD: Cell<Thread> =
        const { Cell::new(Thread { number: 0, has_allocated: false, is_muted: false }) };
    static NESTING: RefCell<Nesting> = const { RefCell::new(Nesting::new()) };
}

fn edit<T>(work: impl FnOnce(&mut Thread) -> T) -> T {
    let mut thread = THREAD.get();
    let result = work(&mut thread);
    THREAD.set(thread);
    result
}

/// Starts the journal, if it has not started. Only the first `listener` ever counts.
///
/// Returns the entries so far, and the address and size of each host block in use after them.
pub fn open(listener: Listener) -> (Vec<Entry>, Vec<(u64, u64)>) {
    LISTENER.get_or_init(|| listener);
    let mut gauges = GAUGES.lock();
    IS_OPEN.store(true, Relaxed);
    let opened = (std::mem::take(&mut gauges.journal), gauges.host_blocks());
    gauges.note_host_reserve();
    opened
}

/// Stops the journal, and discards what is in it.
pub fn close() {
    let mut gauges = GAUGES.lock();
    IS_OPEN.store(false, Relaxed);
    gauges.journal = Vec::new();
}

/// Whether entries are being kept. They never are in a child forked since [`open`].
pub fn is_open() -> bool {
    IS_OPEN.load(Relaxed)
}

/// Removes the entries, oldest first.
pub fn take() -> Vec<Entry> {
    std::mem::take(&mut GAUGES.lock().journal)
}

/// The serial of the next allocation.
pub fn next_serial() -> u64 {
    SERIALS.load(Relaxed)
}

/// Numbers an allocation that this thread is making.
pub fn new_serial() -> u64 {
    edit(|thread| thread.has_allocated = true);
    SERIALS.fetch_add(1, Relaxed)
}

/// This thread's number, which it is given if it has none.
pub fn this_thread() -> u32 {
    edit(|thread| {
        if thread.number == 0 {
            thread.number = THREADS.fetch_add(1, Relaxed) + 1;
        }
        thread.number
    })
}

/// Runs `work` with no call of the listener on this thread, unless it is inside such work already.
pub fn muted<T>(work: impl FnOnce() -> T) -> Option<T> {
    struct Unmute;
    impl Drop for Unmute {
        fn drop(&mut self) {
            edit(|thread| thread.is_muted = false);
        }
    }
    if edit(|thread| std::mem::replace(&mut thread.is_muted, true)) {
        return None;
    }
    let _unmute = Unmute;
    Some(work())
}

pub(crate) fn note(journal: &mut Vec<Entry>, device: Device, change: impl FnOnce() -> Change) {
    if is_open() {
        let (at, thread) = (Instant::now(), THREAD.get().number);
        journal.push(Entry { at, device, thread, change: change() });
    }
}

/// `stack` is the address of one of the hook's variables.
pub(crate) fn before_release(stack: usize) {
    let is_nested = NESTING.with_borrow_mut(|nesting| nesting.release(stack, next_serial()));
    if is_open() {
        this_thread();
        if !is_nested && THREAD.get().has_allocated {
            call(Moment::BeforeOp);
        }
    }
}

pub(crate) fn after_acquire(stack: usize) {
    let began = NESTING.with_borrow_mut(|nesting| nesting.take(stack));
    if let Some(began) = began.filter(|&began| is_open() && began != next_serial()) {
        call(Moment::AfterOp(began));
    }
}

fn call(moment: Moment) {
    if LISTENER.get().and_then(|listener| muted(|| listener(moment))).is_some() {
        edit(|thread| thread.has_allocated = false);
    }
}
