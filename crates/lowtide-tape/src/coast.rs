//! Gets out of the way of a step that has been fitting with plenty of room.
//!
//! While the tape *coasts* it records nothing and only watches the meter. What is saved meanwhile
//! cannot be dropped later, which is why it takes so much room to spare: if the step turns out to
//! be larger, recording starts from there, with most of the budget still free.

use std::sync::Arc;

use crate::backend::{Backend, Done};
use crate::episode::{Mark, Trace};
use crate::tape::Tape;

/// The plain step may take at most one part in this many of the room.
const SPARE_ROOM: u64 = 4;
/// So many episodes in a row must have been that small.
const EPISODES_FIRST: u32 = 3;

/// What a budget knows of its steps' need for room.
#[derive(Default)]
pub(crate) struct Slack {
    /// The largest of the episodes so far.
    largest: Option<Arc<Trace>>,
    episodes: u32,
    /// Some episode came near the limit, or outgrew its coasting. There is no second chance.
    pub ruled_out: bool,
}

impl Slack {
    pub fn note(&mut self, trace: &Arc<Trace>, ceiling: Option<u64>) {
        let room = ceiling.map_or(0, |ceiling| ceiling.saturating_sub(trace.start));
        self.ruled_out |= trace.partial || trace.dictated || trace.plain_rise > room / SPARE_ROOM;
        self.episodes += 1;
        if self.largest.as_ref().is_none_or(|largest| largest.plain_rise <= trace.plain_rise) {
            self.largest = Some(trace.clone());
        }
    }
}

/// An episode that is not being recorded.
pub(crate) struct Coast {
    /// The recorded episode that stands for it in the report.
    pub trace: Arc<Trace>,
    /// Above this many bytes, the step is not what it was taken for.
    expected: u64,
}

impl<B: Backend> Tape<B> {
    /// Whether the episode in progress is going unrecorded.
    pub fn is_coasting(&self) -> bool {
        self.block.as_ref().is_some_and(|block| block.coast.is_some())
    }

    /// Looks at the meter, and says whether the next op may still go unrecorded.
    pub fn keeps_coasting(&mut self) -> Done<bool, B> {
        if self.is_coasting() {
            self.sample()?;
        }
        let Some(block) = &mut self.block else { return Ok(false) };
        if block.coast.take_if(|coast| block.now > coast.expected).is_some() {
            (block.budget.slack.ruled_out, block.started_late) = (true, true);
        }
        Ok(block.coast.is_some())
    }

    /// An episode is about to begin with `opening`. Returns whether it will go unrecorded.
    pub fn begin_coasting(&mut self, opening: Mark) -> Done<bool, B> {
        let is_free = self.is_idle() && !self.force_replay && self.backward.is_none();
        self.observe()?;
        let Some(block) = self.block.as_mut().filter(|block| is_free && block.episode.is_none())
        else {
            return Ok(false);
        };
        let (slack, room) =
            (&block.budget.slack, block.ceiling.unwrap_or(0).saturating_sub(block.now));
        let trace = slack.largest.clone().filter(|trace| {
            let is_proven = !slack.ruled_out && slack.episodes >= EPISODES_FIRST;
            is_proven && trace.opening == Some(opening) && trace.plain_rise <= room / SPARE_ROOM
        });
        let Some(trace) = trace.filter(|_| block.device.counting == lowtide_text::Counting::Exact)
        else {
            return Ok(false);
        };
        block.end_update();
        let expected = block.now + trace.plain_rise + trace.plain_rise / 8 + block.device.jitter;
        block.coast = Some(Coast { trace, expected });
        Ok(true)
    }
}
