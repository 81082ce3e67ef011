//! Tells where a step ends when the user's code does not say, from its module calls and backwards.

use crate::backend::Backend;
use crate::saved::HandleId;
use crate::tape::Tape;

/// What has happened in a block, as far as its end is concerned.
#[derive(Default)]
pub(crate) struct Calls {
    /// The first handle of the block.
    pub start: Option<HandleId>,
    /// The end of the handles of the first call that saved anything.
    first_end: Option<HandleId>,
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
    /// Nothing needed gradients, or its first graph has died without a backward.
    Fruitless,
}

impl<B: Backend> Tape<B> {
    /// An outermost module call has returned.
    pub fn call_returned(&mut self) {
        let next = self.saved.next_id();
        if let Some(block) = self.block.as_mut().filter(|block| block.calls.start != Some(next)) {
            block.calls.first_end.get_or_insert(next);
        }
    }

    /// How far the open block has come.
    pub fn stage(&self) -> Stage {
        let Some(block) = &self.block else { return Stage::Fruitless };
        let Calls { start, first_end, differentiated } = block.calls;
        let is_running = block.episode.is_some() || block.coast.is_some();
        let has_died = start.zip(first_end).is_some_and(|(from, to)| !self.saved.any_in(from..to));
        match (differentiated, is_running) {
            (true, true) => Stage::Lingering,
            (true, false) => Stage::Finished,
            // A custom Function saves tensors without starting an episode.
            (false, _) if !has_died && (is_running || first_end.is_some()) => Stage::Forward,
            (false, _) => Stage::Fruitless,
        }
    }
}
