//! Tells where a step ends when the user's code does not say, from its module calls and backwards.

use std::collections::VecDeque;

use crate::backend::Backend;
use crate::saved::HandleId;
use crate::tape::Tape;

/// If the graphs of so many calls in a row have died, the calls are an evaluation and no step.
const DEAD_CALLS: usize = 8;

/// What has happened in a block, as far as its end is concerned.
#[derive(Default)]
pub(crate) struct Calls {
    /// The first handle of the block.
    pub start: Option<HandleId>,
    /// The end of the handles of the first call that saved anything.
    first_end: Option<HandleId>,
    /// The same for the latest such calls.
    latest_ends: VecDeque<HandleId>,
    has_returned: bool,
    /// A backward has run that was not part of a forward, as a gradient penalty's is.
    pub differentiated: bool,
}

/// How far the open block has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// A backward is still to be expected.
    Forward,
    /// A backward has run, but has left much of the graph for another.
    Lingering,
    /// The backward has run.
    Finished,
    /// Nothing needed gradients, or its first graph or its latest ones have died without a backward.
    Fruitless,
}

impl<B: Backend> Tape<B> {
    /// An outermost module call has returned.
    pub fn call_returned(&mut self) {
        let next = self.saved.next_id();
        self.block.iter_mut().for_each(|block| block.calls.has_returned = true);
        if let Some(block) = self.block.as_mut().filter(|block| block.calls.start != Some(next)) {
            let Calls { first_end, latest_ends, .. } = &mut block.calls;
            first_end.get_or_insert(next);
            latest_ends.extend((latest_ends.back() != Some(&next)).then_some(next));
            latest_ends.drain(..latest_ends.len().saturating_sub(DEAD_CALLS + 3));
        }
    }

    /// Whether an unmarked step is past its first call, so that what runs may be no part of it.
    pub(crate) fn is_between_calls(&self) -> bool {
        !self.in_region() && self.block.as_ref().is_some_and(|it| it.calls.has_returned)
    }

    /// How far the open block has come.
    pub fn stage(&self) -> Stage {
        let Some(block) = &self.block else { return Stage::Fruitless };
        let Calls { start, first_end, ref latest_ends, differentiated, .. } = block.calls;
        let is_running = block.episode.is_some() || block.coast.is_some();
        // A loop still holds the results of this call and of the one before.
        let latest =
            (latest_ends.len() > DEAD_CALLS + 2).then(|| (latest_ends[0], latest_ends[DEAD_CALLS]));
        let mut spans = start.zip(first_end).into_iter().chain(latest);
        let has_died = spans.any(|(from, to)| !self.saved.any_in(from..to));
        match (differentiated, is_running) {
            (true, true) => Stage::Lingering,
            (true, false) => Stage::Finished,
            // A custom Function saves tensors without starting an episode.
            (false, _) if !has_died && (is_running || first_end.is_some()) => Stage::Forward,
            (false, _) => Stage::Fruitless,
        }
    }
}
