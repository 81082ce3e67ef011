//! Tells where a step ends when the user's code does not say, from its module calls and backwards.

use std::collections::VecDeque;

use lowtide_tape::{HandleId, Saved};

/// If the graphs of so many calls in a row have died, the calls are an evaluation and no step.
const DEAD_CALLS: usize = 8;

/// How far a step has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// A backward is still to be expected.
    Forward,
    /// A backward has run, but has left much of the graph for another.
    Retained,
    /// The backward has run.
    Finished,
    /// Nothing needed gradients, or its first graph or its latest ones have died without a backward.
    Abandoned,
}

/// What has happened in a step, as far as its end is concerned.
#[derive(Default)]
pub(crate) struct Calls {
    /// The first handle of the step.
    start: HandleId,
    /// The end of the handles of the first call that saved anything.
    first_end: Option<HandleId>,
    /// The same for the latest such calls.
    latest_ends: VecDeque<HandleId>,
    has_returned: bool,
    /// A backward has run that was not part of a forward, as a gradient penalty's is.
    has_differentiated: bool,
}

impl Calls {
    pub fn new(saved: &Saved) -> Calls {
        Calls { start: saved.next_id(), ..Calls::default() }
    }

    /// An outermost module call has returned.
    pub fn note_return(&mut self, saved: &Saved) {
        let next = saved.next_id();
        self.has_returned = true;
        if next != *self.latest_ends.back().unwrap_or(&self.start) {
            self.first_end.get_or_insert(next);
            self.latest_ends.push_back(next);
            self.latest_ends.drain(..self.latest_ends.len().saturating_sub(DEAD_CALLS + 3));
        }
    }

    pub fn note_backward(&mut self, creates_graph: bool) {
        self.has_differentiated |= !creates_graph;
    }

    /// Whether an unmarked step is past its first call, so that what runs may be no part of it.
    pub fn is_past_first(&self) -> bool {
        self.has_returned
    }

    pub fn progress(&self, saved: &Saved, is_in_iteration: bool) -> Progress {
        let ends = &self.latest_ends;
        // A loop still holds the results of this call and of the one before.
        let latest = (ends.len() > DEAD_CALLS + 2).then(|| ends[0]..ends[DEAD_CALLS]);
        let mut spans = self.first_end.map(|end| self.start..end).into_iter().chain(latest);
        let has_died = spans.any(|span| saved.range(span).next().is_none());
        match (self.has_differentiated, is_in_iteration) {
            (true, true) => Progress::Retained,
            (true, false) => Progress::Finished,
            // A custom Function saves tensors without starting an iteration.
            (false, _) if !has_died && (is_in_iteration || self.first_end.is_some()) => {
                Progress::Forward
            }
            (false, _) => Progress::Abandoned,
        }
    }
}
