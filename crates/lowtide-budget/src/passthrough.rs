//! Gets out of the way of an iteration that is known to fit.
//!
//! In a *passthrough* nothing is recorded, and only the meter is watched: at each autograd node it
//! has to be about where it was in an earlier iteration. If it is not, recording starts from there.
//! What has been saved by then cannot be recomputed. So unless it could be offloaded, a passthrough
//! takes so much room to spare that most of the budget is still free. If it could, it leaves when
//! the step is short, and at the latest before a backward that is not known to fit.

use std::sync::Arc;

use lowtide_units::Bytes;

use crate::forecast::Request;
use crate::trace::{Signature, Trace};

/// Where nothing can be offloaded, an iteration may take one part in this many of the room.
const ROOM_WITHOUT_OFFLOADING: u64 = 4;
/// Elsewhere, it has to leave one part in this many of its own size.
const LEAST_SPARE: u64 = 16;
/// Memory may be higher than expected by one part in this many.
const TOLERANCE: u64 = 8;
/// Backward may take this many times as much as forward has added, as for larger logits.
const BACKWARD_FACTOR: u64 = 4;
/// So many iterations in a row must have gone well, and this many times as many after each setback.
const ITERATIONS_FIRST: u64 = 3;
const PATIENCE_FACTOR: u64 = 8;

/// How much evidence it takes to record less.
#[derive(Default)]
pub(crate) struct Patience {
    setbacks: u32,
}

impl Patience {
    pub fn note_setback(&mut self) {
        self.setbacks += 1;
    }

    pub fn is_met_by(&self, iterations: u64) -> bool {
        iterations >= ITERATIONS_FIRST.saturating_mul(PATIENCE_FACTOR.saturating_pow(self.setbacks))
    }
}

/// An iteration that is not being recorded.
pub struct Passthrough {
    /// The recorded iteration that stands for it in the report.
    pub(crate) trace: Arc<Trace>,
    /// The newest autograd node at its first op.
    pub first_node: u64,
    /// For each node from that one on, the bytes above which it is not what it was taken for.
    pub levels: Arc<[Bytes]>,
    /// Unless most of the room is left whatever it does: the most that may ever be in use.
    pub ceiling: Option<Bytes>,
    start: Start,
}

impl Passthrough {
    /// Nothing watches its backward, so that has to be the one that was measured.
    pub(crate) fn expects(&self, request: Request, newest_node: u64) -> bool {
        let made = newest_node.saturating_sub(self.first_node);
        self.trace.backwards.iter().any(|&(known, then)| match self.ceiling {
            None => known.creates_graph == request.creates_graph,
            Some(_) => (known, then) == (request, made),
        })
    }

    /// What has to leave the device before backward, if it ends with `now` bytes in use.
    pub(crate) fn burden(&self, now: Bytes) -> Bytes {
        let saved = now.above(self.start.now);
        let is_heavy = self.ceiling.is_some() && saved > self.start.room / ROOM_WITHOUT_OFFLOADING;
        if is_heavy { saved } else { Bytes::ZERO }
    }

    pub(crate) fn is_outgrown(&self, newest_node: u64, now: Bytes) -> bool {
        let index = newest_node.saturating_sub(self.first_node);
        self.levels.get(index as usize).is_none_or(|&level| now > level)
    }
}

/// Where an iteration begins.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    pub now: Bytes,
    /// What the step's target leaves.
    pub room: Bytes,
    pub ceiling: Bytes,
    pub jitter: Bytes,
    /// What the iteration saves could leave the device.
    pub may_offload: bool,
}

impl Start {
    fn is_ample_for(&self, trace: &Trace) -> bool {
        trace.plain_rise <= self.room / ROOM_WITHOUT_OFFLOADING
    }

    fn has_room_for(&self, trace: &Trace) -> bool {
        match self.may_offload && trace.traits.was_plain {
            true => trace.plain_rise + trace.plain_rise / LEAST_SPARE <= self.room,
            false => self.is_ample_for(trace),
        }
    }
}

/// What a budget knows of its iterations' need for room.
#[derive(Default)]
pub(crate) struct Slack {
    /// The largest of the iterations that have fitted.
    largest: Option<Arc<Trace>>,
    /// How many have, since one that began like it turned out to be no such iteration.
    fitted: u64,
    /// How many of the latest have had the very backwards of the largest.
    steady: u64,
    patience: Patience,
}

impl Slack {
    /// An iteration that began at `start` has been recorded.
    pub fn note(&mut self, trace: &Arc<Trace>, start: Start) {
        let (opening, is_whole) = (trace.traits.opening, !trace.traits.is_partial);
        if is_whole && !trace.traits.has_checkpoints && start.has_room_for(trace) {
            let is_steady = self.largest.as_ref().is_none_or(|it| it.backwards == trace.backwards);
            (self.fitted, self.steady) =
                (self.fitted + 1, if is_steady { self.steady + 1 } else { 0 });
            if self.largest.as_ref().is_none_or(|it| it.plain_rise <= trace.plain_rise) {
                self.largest = Some(trace.clone());
            }
        } else if opening.is_some_and(|it| self.covering(it).is_some()) && self.fitted > 0 {
            self.note_setback();
        }
    }

    /// An iteration's first op was no guide to its size.
    pub fn note_setback(&mut self) {
        self.fitted = 0;
        self.patience.note_setback();
    }

    fn covering(&self, opening: Signature) -> Option<&Arc<Trace>> {
        self.largest.as_ref().filter(|it| it.traits.opening.is_some_and(|it| it.covers(opening)))
    }

    /// For an iteration that begins with `opening`, when the newest node is `first_node`.
    pub fn passthrough(
        &self,
        opening: Signature,
        first_node: u64,
        start: Start,
    ) -> Option<Passthrough> {
        let is_proven = self.patience.is_met_by(self.fitted);
        let trace = self.covering(opening).filter(|it| is_proven && start.has_room_for(it))?;
        let ceiling = (!start.is_ample_for(trace)).then_some(start.ceiling);
        if ceiling.is_some() && self.steady < ITERATIONS_FIRST {
            return None;
        }
        let leeway = (trace.plain_rise / TOLERANCE)
            .min(start.room.above(trace.plain_rise) / BACKWARD_FACTOR)
            .share_of(trace.plain_rise);
        let level = |rise: &Bytes| {
            start.now + *rise + Bytes((rise.0 as f64 * leeway) as u64) + start.jitter
        };
        // Some steps make a few more nodes than others, as where experts come and go.
        let extra = 1 + trace.rises.len() / TOLERANCE as usize;
        let rises = trace.rises.iter().chain(std::iter::repeat_n(trace.rises.last()?, extra));
        let levels = rises.map(level).collect();
        Some(Passthrough { trace: trace.clone(), first_node, levels, ceiling, start })
    }
}
