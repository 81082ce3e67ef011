//! Gets out of the way of an iteration that has been fitting with plenty of room.
//!
//! In a *passthrough* nothing is recorded, and only the meter is watched. What is saved meanwhile
//! cannot be freed later, which is why it takes so much room to spare: if the iteration turns out to
//! be larger, recording starts from there, with most of the budget still free.

use std::sync::Arc;

use lowtide_units::Bytes;

use crate::trace::{Signature, Trace};

/// The plain iteration may take at most one part in this many of the room.
const SPARE_ROOM: u64 = 4;
/// So many iterations in a row must have been that small.
const ITERATIONS_FIRST: u32 = 3;
const EVENTS_FOR_EACH_OP: usize = 2;

/// An iteration that is not being recorded.
pub(crate) struct Passthrough {
    /// The recorded iteration that stands for it in the report.
    pub trace: Arc<Trace>,
    /// Above this many bytes, the iteration is not what it was taken for.
    expected: Bytes,
    jitter: Bytes,
    /// The bytes in use at the last op.
    last: Bytes,
    /// How many of the trace's events have been looked at, and the most that one of them took.
    events: usize,
    most_growth: Bytes,
}

impl Passthrough {
    /// Comes before each op. An op that has added more than its like did gives a larger iteration
    /// away long before the total would, and so before much has been saved.
    pub fn is_outgrown(&mut self, now: Bytes) -> bool {
        // The trace may have events that a passthrough does not see, so this runs ahead in it.
        let ahead = self.trace.fixed.iter().skip(self.events).take(EVENTS_FOR_EACH_OP);
        self.most_growth = ahead.map(|event| event.growth).fold(self.most_growth, Bytes::max);
        self.events += EVENTS_FOR_EACH_OP;
        let added = now.above(std::mem::replace(&mut self.last, now));
        now > self.expected + self.jitter || added > self.most_growth * 2 + self.jitter
    }
}

/// What a budget knows of its iterations' need for room.
#[derive(Default)]
pub(crate) struct Slack {
    /// The largest of the iterations so far.
    largest: Option<Arc<Trace>>,
    iterations: u32,
    /// Some iteration came near the limit, or outgrew its passthrough. There is no second chance.
    is_ruled_out: bool,
}

impl Slack {
    pub fn note(&mut self, trace: &Arc<Trace>, ceiling: Option<Bytes>) {
        let is_large =
            trace.plain_rise > ceiling.unwrap_or_default().above(trace.start) / SPARE_ROOM;
        self.is_ruled_out |= trace.traits.is_partial || trace.traits.has_checkpoints || is_large;
        self.iterations += 1;
        if self.largest.as_ref().is_none_or(|largest| largest.plain_rise <= trace.plain_rise) {
            self.largest = Some(trace.clone());
        }
    }

    pub fn rule_out(&mut self) {
        self.is_ruled_out = true;
    }

    /// For an iteration that begins with `opening`, at `now` bytes with `room` above.
    pub fn passthrough(
        &self,
        opening: Signature,
        (now, room): (Bytes, Bytes),
        jitter: Bytes,
    ) -> Option<Passthrough> {
        let trace = self.largest.clone().filter(|trace| {
            let is_proven = !self.is_ruled_out && self.iterations >= ITERATIONS_FIRST;
            is_proven
                && trace.traits.opening == Some(opening)
                && trace.plain_rise <= room / SPARE_ROOM
        })?;
        let expected = now + trace.plain_rise + trace.plain_rise / 8;
        Some(Passthrough {
            trace,
            expected,
            jitter,
            last: now,
            events: 0,
            most_growth: Bytes::ZERO,
        })
    }
}
