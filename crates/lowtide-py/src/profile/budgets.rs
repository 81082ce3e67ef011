//! What budgets and checkpoints tell the open profiles: their steps, and what they run again.

use std::any::Any;
use std::cell::Cell;

use lowtide_hooks::journal;
use lowtide_tape::OpRun;
use lowtide_text::StepSummary;
use pyo3::prelude::*;

use super::profiler::tell_open;

thread_local! {
    static IS_REPLAYING: Cell<bool> = const { Cell::new(false) };
}

/// A budgeted step has ended.
pub fn note_step(summary: &StepSummary, failed: bool) {
    tell_open(|_, observer| {
        observer.profile.note_step(summary, failed);
        Ok(())
    });
}

/// The tape at the address `tape` has recorded the op that this thread has just run.
pub fn note_recorded(tape: usize, op: OpRun) {
    tell_open(|py, observer| observer.note_recorded(py, tape, op));
}

/// What this thread allocates until the result is dropped goes to the site of one of `ops`.
pub fn watch_replay(tape: usize, ops: impl Iterator<Item = OpRun>) -> Option<Box<dyn Any>> {
    journal::is_open().then(|| {
        let (since, is_nested) = (journal::next_serial(), IS_REPLAYING.replace(true));
        Box::new(Replay { tape, ops: ops.collect(), since, is_nested }) as Box<dyn Any>
    })
}

/// Whether this thread's allocations will be claimed when its replay ends.
pub(super) fn is_replaying() -> bool {
    IS_REPLAYING.get()
}

struct Replay {
    tape: usize,
    ops: Vec<OpRun>,
    since: u64,
    is_nested: bool,
}

impl Drop for Replay {
    fn drop(&mut self) {
        IS_REPLAYING.set(self.is_nested);
        tell_open(|_: Python<'_>, observer| {
            observer.claim_replay(self.tape, &self.ops, self.since);
            Ok(())
        });
    }
}
