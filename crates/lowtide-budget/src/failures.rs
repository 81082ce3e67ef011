//! Puts together what an out-of-memory error says.

use lowtide_tape::{Backend, Tape, Work};
use lowtide_text::{
    BudgetFailure, Census, Floor, Limit, LimitKind, Note, Obstacle, Offloaded, Refusal, Stage,
};
use lowtide_units::Bytes;

use crate::error::Done;
use crate::moment::{Moment, Named};
use crate::session::Session;

/// The limit that a failure came under.
#[derive(Clone)]
pub struct Terms {
    pub(crate) device: String,
    pub(crate) limit: Limit,
    pub(crate) kind: LimitKind,
    pub(crate) ceiling: Option<Bytes>,
    /// What the limit does not count.
    pub(crate) offset: Bytes,
}

/// A step has run short of memory. Naming what holds it takes a [`Census`].
#[derive(Clone)]
pub struct Shortage {
    pub(crate) terms: Terms,
    /// The least limit that could work.
    pub floor: Floor,
    pub(crate) inexact_floor: Option<Floor>,
    pub(crate) tiled_logits: Option<Bytes>,
    pub(crate) moment: Moment,
    pub(crate) stage: Stage,
    pub(crate) notes: Vec<Note>,
}

impl std::fmt::Debug for Shortage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a shortage in {:?}, with a floor of {}", self.stage, self.floor)
    }
}

impl Shortage {
    /// For work after a step's backward, with `total` bytes in use, its `temporaries` among them.
    pub fn in_update(terms: Terms, total: Bytes, temporaries: Bytes) -> Shortage {
        let (baseline, stage) = (total.above(temporaries), Stage::Update);
        let moment = Moment { total, baseline, stage, since: u64::MAX, ..Moment::default() };
        let floor = Floor { bytes: total, is_lower_bound: true };
        Shortage {
            terms,
            floor,
            inexact_floor: None,
            tiled_logits: None,
            moment,
            stage,
            notes: Vec::new(),
        }
    }

    /// Before an optimizer's step that would take `total` bytes, and that cannot spill for this reason.
    pub fn before_update(terms: Terms, (now, total): (Bytes, Bytes), notes: Vec<Note>) -> Shortage {
        let floor = Floor { bytes: total.above(terms.offset), is_lower_bound: true };
        Shortage { floor, notes, ..Shortage::in_update(terms, now, Bytes::ZERO) }
    }

    /// Why a tier could not help.
    pub fn note_obstacle(&mut self, obstacle: Obstacle) {
        self.notes.retain(|note| !matches!(note, Note::NotOffloaded(_)));
        self.notes.push(Note::NotOffloaded(obstacle));
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        &self.terms.device
    }

    /// Whether it came after backward.
    pub fn is_in_update(&self) -> bool {
        self.stage == Stage::Update
    }

    /// The whole error. A `refusal` comes with the sequence number of its node, if that is known.
    pub fn explain<B: Backend>(
        self,
        tape: &Tape<B>,
        (census, offloaded, unused_tier): (Census, Offloaded, Option<&'static str>),
        refusal: Option<(Refusal, Option<u64>)>,
    ) -> BudgetFailure {
        let Shortage { terms, floor, inexact_floor, tiled_logits, mut moment, stage, notes } = self;
        let (mut refusal, node) = refusal.unzip();
        let mut room = terms.ceiling.unwrap_or(moment.total);
        let mut made_node = None;
        if let Some(refusal) = &mut refusal {
            moment.total = refusal.allocated.unwrap_or(moment.total);
            let wanted = moment.total + refusal.requested.unwrap_or_default();
            // A CPU's allocator tells no totals. It refuses at the limit, or sooner.
            if refusal.allocated.is_some() || wanted <= room {
                room = moment.total + refusal.fragmented + refusal.free;
            }
            refusal.node.take_if(|_| stage != Stage::Backward);
            made_node =
                refusal.node.as_ref().map(|_| tape.makers().maker_of(Work::Node(node.flatten())));
        }
        // A view's node has no maker. What it passes on is like what the last unpacking node had.
        moment.maker = made_node.filter(|&it| it != 0).unwrap_or(moment.maker);
        let Named { holders, logits, is_at_logits, site } =
            moment.name(tape, &census, refusal.is_some() || stage == Stage::Update);
        BudgetFailure {
            device: terms.device,
            kind: terms.kind,
            limit: if let Limit::Bytes(bytes) = terms.limit { Some(Bytes(bytes)) } else { None },
            offset: terms.offset,
            floor,
            inexact_floor,
            tiled_logits,
            stage,
            site: site.filter(|_| made_node != Some(0)),
            refusal,
            holders,
            offloaded,
            unused_tier,
            room,
            logits,
            is_at_logits,
            census,
            notes,
        }
    }
}

/// The running op or backward has raised. What is held now will be gone when the block closes.
pub fn note_error<B: Backend>(session: &mut Session<B>) {
    let stage = if session.in_backward() { Stage::Backward } else { Stage::Forward };
    if let Some(step) = session.step.as_mut() {
        step.note_error(&session.tape, stage);
    }
}

/// The device has refused an op between the module calls of an unmarked step, which cannot be
/// closed from there. This lets go of the step's tensors, and returns its error.
pub fn interrupt<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    session.end_event(false)?;
    if session.regions.depth() == 0 {
        session.stop_recording()?;
    }
    session.step.as_mut().map_or(Ok(()), |step| step.interrupt(&session.tape))
}

/// Whether the open step was [interrupted](interrupt), and has had no backward since.
pub fn is_interrupted<B: Backend>(session: &Session<B>) -> bool {
    session.step.as_ref().is_some_and(|step| step.is_interrupted())
}

/// The limit of the open block.
pub fn terms<B: Backend>(session: &Session<B>) -> Option<Terms> {
    session.step.as_ref().map(|step| step.terms())
}
