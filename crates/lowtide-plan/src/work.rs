//! Bounds a search by a count of steps, so that its result does not depend on the machine, and
//! lets the program around it interrupt it.

use std::cell::Cell;
use std::sync::OnceLock;

/// About thirty milliseconds.
const STEPS_BETWEEN_POLLS: u64 = 3_000_000;

/// Says whether a search should stop now, as after Ctrl-C.
pub type Poll<'a> = &'a dyn Fn() -> bool;

/// Calls a search once, on this thread. An interpreter can let its other threads run meanwhile.
pub type Host = fn(&mut (dyn FnMut(Poll<'_>) + Send));

static HOST: OnceLock<Host> = OnceLock::new();

/// Has every search of the process run under `host`. Only the first call counts.
pub fn set_host(host: Host) {
    HOST.get_or_init(|| host);
}

/// Runs `search` under the host, with `steps` to spend. `None` if it was interrupted.
pub(crate) fn bounded<T: Send>(steps: u64, search: impl Fn(&Work) -> T + Sync) -> Option<T> {
    let mut found = None;
    let mut run = |poll: Poll<'_>| {
        let (done, was_cut_short, is_interrupted) = Default::default();
        let (end, next_poll) = (Cell::new(steps), Cell::new(STEPS_BETWEEN_POLLS));
        let work = Work { done, end, was_cut_short, poll, next_poll, is_interrupted };
        found = Some(search(&work)).filter(|_| !work.is_interrupted.get());
    };
    match HOST.get() {
        Some(host) => host(&mut run),
        None => run(&|| false),
    }
    found
}

/// What a search may still do. A step is about one look at an op, or some ten nanoseconds.
pub(crate) struct Work<'a> {
    done: Cell<u64>,
    end: Cell<u64>,
    was_cut_short: Cell<bool>,
    poll: Poll<'a>,
    next_poll: Cell<u64>,
    is_interrupted: Cell<bool>,
}

impl Work<'_> {
    pub fn spend(&self, steps: u64) {
        self.done.set(self.done.get() + steps);
        if self.done.get() >= self.next_poll.get() && !self.is_interrupted.get() {
            self.next_poll.set(self.done.get() + STEPS_BETWEEN_POLLS);
            self.is_interrupted.set((self.poll)());
        }
    }

    pub fn left(&self) -> u64 {
        if self.is_interrupted.get() { 0 } else { self.end.get().saturating_sub(self.done.get()) }
    }

    pub fn is_spent(&self) -> bool {
        self.left() == 0
    }

    /// Runs `search` with no more than `steps` of what is left.
    pub fn at_most<T>(&self, steps: u64, search: impl FnOnce() -> T) -> T {
        let outer = self.end.get();
        self.end.set(outer.min(self.done.get().saturating_add(steps)));
        let found = search();
        self.end.set(outer);
        found
    }

    /// A limit has been given up for lack of steps, so a plan for it may exist.
    pub fn note_cut_short(&self) {
        self.was_cut_short.set(true);
    }

    pub fn was_cut_short(&self) -> bool {
        self.was_cut_short.get()
    }
}
