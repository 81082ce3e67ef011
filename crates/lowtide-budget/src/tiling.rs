//! Decides which results are deferred, and how large their tiles are.
//!
//! A *deferred* tensor is not made when its op is called. The row-wise ops that follow are deferred
//! too, until one has a narrow result. A *sweep* then runs the chain a tile of rows at a time. To
//! the tape, a sweep is one op.

use lowtide_tape::{Backend, Site};
use lowtide_text::{Note, Tiled};
use lowtide_tile::{
    BYTES_PER_LOGIT, Count, Demand, Role, Widths, is_worth_tiling, smallest_tile, tile_bytes,
};
use lowtide_units::{Bytes, Digest, Nanos};
use rustc_hash::FxHashSet;

use crate::device::DeviceTag;
use crate::error::Done;
use crate::host::HostWork;
use crate::intent::Intent;
use crate::session::Session;
use crate::step::Step;
use crate::trace::Signature;

/// A loss that takes less than one part in this many of the room is left alone.
const MINOR: u64 = 4;
/// The backward of a gated MLP holds about this many tensors of its middle's size.
const COPIES_OF_A_MIDDLE: u64 = 8;
/// Tiles may always take one part in this many of what is in use, which saves many launches.
const NEGLIGIBLE: u64 = 32;

/// What one step's deferred tensors add up to.
#[derive(Clone, Default)]
pub struct Counts {
    /// What they would take if they were made.
    pub deferred: Count,
    /// The products among them that will be made whole.
    pub products: Count,
    /// Those that have been.
    pub cached: Count,
    /// What tiling those would save.
    pub inexact_saving: Count,
}

/// What a step knows of its tiling.
#[derive(Default)]
pub(crate) struct Tiling {
    pub counts: Counts,
    tiled: Vec<Tiled>,
    /// The rows and the width of the middles of MLPs that are tiled.
    middles: FxHashSet<(u64, u64)>,
    /// Present if logits were deferred: the most that `exact=False` would have saved on one product.
    inexact_saving: Option<Bytes>,
    /// The largest deferred tensor that had to be made, and who read it.
    made_whole: Option<(String, Bytes)>,
    /// One had to be made that `exact=False` would not have spared.
    pub has_untileable: bool,
    /// Something was not tiled, on an estimate that there was room.
    pub has_trusted_room: bool,
    /// The meter's last peak has tiles in it.
    has_swept: bool,
}

impl Tiling {
    /// What an untiled step would have used since the last call, given this step's `peak` and what
    /// it uses `now`.
    pub fn untiled(&mut self, peak: Bytes, now: Bytes) -> Bytes {
        let own = if std::mem::take(&mut self.has_swept) { now } else { peak };
        (own + self.counts.deferred.take_most()).above(self.counts.cached.get())
    }

    /// The chains of which some tile was made.
    pub fn tiled(&self) -> Vec<Tiled> {
        self.tiled.iter().filter(|it| it.tile_rows > 0).cloned().collect()
    }

    /// See [`lowtide_text::BudgetFailure::tiled_logits`].
    pub fn tiled_logits(&self, is_exact: bool) -> Option<Bytes> {
        let saving = self.inexact_saving.filter(|_| self.made_whole.is_none());
        saving.map(|it| if is_exact { it } else { Bytes::ZERO })
    }

    /// What had to be made whole, if that matters in a step that would rise by `plain_rise`.
    pub fn note(&self, plain_rise: Bytes) -> Option<Note> {
        let made_whole = self.made_whole.clone().filter(|it| it.1 > plain_rise / NEGLIGIBLE);
        made_whole.map(|(reader, bytes)| Note::MadeWhole(reader, bytes))
    }
}

/// What a budget has learned of it.
#[derive(Default)]
pub(crate) struct Lessons {
    pub widths: Widths,
    /// A step has not fitted, so no estimate of room is trusted any more.
    pub distrusts_room: bool,
    /// Compiled code reads the loss, so that cannot wait for its backward.
    needs_loss: bool,
}

/// An op whose result could begin a chain.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// Where it runs.
    pub device: DeviceTag,
    /// The rows of its result.
    pub rows: u64,
    /// Their width.
    pub width: u64,
    /// The bytes of an element.
    pub item_bytes: u64,
    /// What kind of op it is.
    pub seed: Seed,
    /// What [`role_of`] has said.
    pub role: Role,
}

/// See [`Candidate::seed`].
#[derive(Clone, Copy, Debug)]
pub enum Seed {
    /// A matrix product.
    Product {
        /// How many elements it sums over.
        inner: u64,
        /// It has a batch of right factors, and cannot be tiled.
        is_batched: bool,
        /// Its right factor needs a gradient.
        trains_weight: bool,
    },
    /// A log-softmax or a logsumexp.
    Loss,
    /// Any other row-wise op.
    Other,
}

/// How a result is deferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// It is made a tile at a time.
    Tiled,
    /// It is made whole when it is needed, and may be freed or overwritten while its user holds it.
    Whole {
        /// What making it by tiles would save.
        inexact_saving: Bytes,
    },
}

fn lessons<B: Backend>(session: &mut Session<B>) -> Option<&mut Lessons> {
    Some(&mut session.step.as_mut()?.learned_mut().tiling)
}

/// An embedding table has so many `rows`.
pub fn note_vocabulary<B: Backend>(session: &mut Session<B>, rows: Option<u64>) {
    lessons(session).zip(rows).into_iter().for_each(|(it, rows)| it.widths.note_vocabulary(rows));
}

/// Tensors of this `width`, or else losses, are not to be deferred again.
pub fn rule_out<B: Backend>(session: &mut Session<B>, width: Option<u64>) {
    match (lessons(session), width) {
        (Some(lessons), Some(width)) => lessons.widths.rule_out(width),
        (Some(lessons), None) => lessons.needs_loss = true,
        (None, _) => {}
    }
}

/// Whether a loss may wait for its backward.
pub fn may_wait<B: Backend>(session: &mut Session<B>) -> bool {
    lessons(session).is_some_and(|it| !it.needs_loss)
}

/// The open step's counts, and whether its results have to keep their bits.
pub fn terms<B: Backend>(session: &Session<B>) -> Option<(Counts, bool)> {
    session.step.as_ref().map(|step| (step.tiling.counts.clone(), step.is_exact()))
}

/// Whether a forward's ops may be deferred now.
pub fn may_defer<B: Backend>(session: &Session<B>) -> bool {
    session.in_step() && !session.in_backward() && !session.in_region() && session.depths.keep == 0
}

/// Whether the running code's weights will be gone when it returns.
pub fn is_in_sharded_unit<B: Backend>(session: &Session<B>) -> bool {
    session.units.current() != 0
}

/// Comes for each op that could begin a chain, with its result's rows and width. `None` if that is
/// not worth considering.
pub fn role_of<B: Backend>(
    session: &mut Session<B>,
    (rows, width): (u64, u64),
    seed: Seed,
) -> Option<Role> {
    let (is_open, is_recording) = (may_defer(session), session.is_recording());
    let widths = &mut lessons(session).filter(|_| is_open)?.widths;
    let role = match seed {
        Seed::Product { inner, .. } => widths.note_product(inner, width),
        Seed::Loss => widths.note_loss(width),
        Seed::Other => widths.role_of(width).filter(|_| is_recording),
    };
    let is_exact = session.step.as_ref()?.is_exact();
    let is_allowed = role == Some(Role::Logits) || !(is_exact || is_in_sharded_unit(session));
    role.filter(|_| is_worth_tiling(rows, width) && is_allowed && !session.is_passing_through())
}

/// Whether, and how, to begin a chain with `candidate`.
pub fn consider<B: Backend>(
    session: &mut Session<B>,
    candidate: Candidate,
) -> Done<Option<Way>, B> {
    let Candidate { device, rows, width, item_bytes, seed, role } = candidate;
    let (elements, allowance) = (Bytes(rows * width), session.policy().allowance());
    let (tape, Some(step)) = (&mut session.tape, session.step.as_mut()) else { return Ok(None) };
    if step.device().tag != device {
        return Ok(None);
    }
    step.observe(tape)?;
    let counts = step.tiling.counts.clone();
    let lasting = step.lasting(tape.graph()).above(counts.cached.get());
    let (bytes, is_under_way) = (elements * item_bytes, counts.deferred.get() > Bytes::ZERO);
    let loss = elements * BYTES_PER_LOGIT;
    let plain = lasting + (tape.store().plain_saved_bytes() + loss).min(allowance + loss * MINOR);
    let Seed::Product { inner, is_batched, trains_weight } = seed else {
        return Ok((is_under_way || !trusts_room(step, plain)).then_some(Way::Tiled));
    };
    let weight = Bytes(inner * width);
    let least = lasting + allowance + if trains_weight { weight * item_bytes } else { Bytes::ZERO };
    if role != Role::Logits {
        let is_tiled = match role {
            Role::Adapter => is_under_way && step.tiling.middles.contains(&(rows, width)),
            _ => rows >= 4 * inner && !trusts_room(step, least + bytes * COPIES_OF_A_MIDDLE),
        } && !is_batched;
        step.tiling.middles.extend(is_tiled.then_some((rows, width)));
        return Ok(is_tiled.then_some(Way::Tiled));
    }
    if !is_under_way && trusts_room(step, plain + bytes) {
        return Ok(None);
    }
    // A gradient in half precision is summed over tiles in float32.
    let sums = if trains_weight && item_bytes < 4 { weight * 4 } else { Bytes::ZERO };
    let tiles = tile_bytes(smallest_tile(rows), width);
    let tiles = tiles.max(step.judge().shown(lasting) / NEGLIGIBLE);
    let inexact_saving = if is_batched { Bytes::ZERO } else { bytes.above(sums + tiles) };
    let inexact_saving = if inexact_saving < bytes / 4 { Bytes::ZERO } else { inexact_saving };
    let need = least + counts.products.get() + bytes + bytes / 4;
    let is_whole = step.is_exact() || inexact_saving == Bytes::ZERO || trusts_room(step, need);
    step.tiling.inexact_saving = step.tiling.inexact_saving.max(Some(inexact_saving));
    Ok(Some(if is_whole { Way::Whole { inexact_saving } } else { Way::Tiled }))
}

/// Whether the step counts on having room for `bytes` in all.
fn trusts_room<B: Backend>(step: &mut Step<B>, bytes: Bytes) -> bool {
    let is_trusted = !step.learned().tiling.distrusts_room && Some(bytes) <= step.judge().target();
    step.tiling.has_trusted_room |= is_trusted;
    is_trusted
}

/// An op that `needs_grad`, or not, has been deferred.
pub fn note_deferred<B: Backend>(session: &mut Session<B>, needs_grad: bool) -> Done<(), B> {
    if needs_grad && !session.in_backward() {
        session.start_recording()?;
    }
    session.sample().map(drop)
}

/// A chain has begun at `site`, with `candidate` deferred in this `way`.
pub fn note_chain<B: Backend>(
    session: &mut Session<B>,
    site: Site,
    candidate: Candidate,
    way: Way,
) {
    let Candidate { rows, width, item_bytes, seed, .. } = candidate;
    let is_product = way == Way::Tiled && matches!(seed, Seed::Product { .. });
    let bytes = Bytes(rows * width * item_bytes);
    let site = session.tape.describer().describe(site);
    let Some(Tiling { tiled, .. }) = session.step.as_mut().map(|step| &mut step.tiling) else {
        return;
    };
    let is_alike = |it: &&mut Tiled| {
        (it.width, it.is_product, &it.site.line) == (width, is_product, &site.line)
    };
    match tiled.iter_mut().find(is_alike) {
        Some(known) => {
            (known.count, known.rows) = (known.count + 1, known.rows.max(rows));
            known.bytes += bytes;
        }
        None => tiled.push(Tiled { site, count: 1, bytes, rows, width, tile_rows: 0, is_product }),
    }
}

/// `reader` needs all of a deferred tensor of so many `bytes`.
pub fn note_made_whole<B: Backend>(session: &mut Session<B>, reader: &str, bytes: Bytes) {
    let largest = session.step.as_mut().map(|step| &mut step.tiling.made_whole);
    if let Some(largest) = largest.filter(|it| it.as_ref().is_none_or(|it| it.1 < bytes)) {
        *largest = Some((reader.to_owned(), bytes));
    }
}

/// A deferred tensor is made whole for a reader that could not take tiles with `exact=False` either.
pub fn note_untileable<B: Backend>(session: &mut Session<B>) {
    session.step.iter_mut().for_each(|step| step.tiling.has_untileable = true);
}

/// The rows and the width of each middle that the step tiles. Any gradient of such a shape may be
/// tiled too, even if its tensor was made whole, as for dropout.
pub fn middles<B: Backend>(session: &Session<B>) -> Vec<(u64, u64)> {
    session.step.iter().flat_map(|step| &step.tiling.middles).copied().collect()
}

/// What the step could still take if it kept only what it must, in order not to thrash.
fn room<B: Backend>(session: &mut Session<B>) -> Done<Bytes, B> {
    session.observe()?;
    let (allowance, graph) = (session.policy().allowance(), session.tape.graph());
    let trusting = session.step.as_ref().filter(|step| !step.learned().tiling.distrusts_room);
    let room = trusting.and_then(|step| Some(step.judge().target()?.above(step.lasting(graph))));
    Ok(room.unwrap_or_default().above(allowance))
}

/// Whether whole products should make way for `bytes` more.
pub fn is_short_of<B: Backend>(session: &mut Session<B>, bytes: Bytes) -> Done<bool, B> {
    Ok(room(session)? < bytes)
}

/// The rows of a tile, for a sweep of matrices of these `widths` that also makes `results`.
pub fn tile_rows<B: Backend>(
    session: &mut Session<B>,
    (demand, widths): (&Demand, &[u64]),
    results: Bytes,
) -> Done<u64, B> {
    let in_use = session.step.as_ref().map(|step| {
        step.judge().shown(step.meter().now()).above(session.tape.graph().private_bytes())
    });
    let room = room(session)?.above(results);
    let negligible = in_use.unwrap_or_default() / NEGLIGIBLE;
    let mut rows = demand.tile_rows(room, negligible);
    if let Some(step) = session.step.as_ref().filter(|step| !step.judge().has_leeway())
        && let Some(target) = step.judge().target()
    {
        rows = demand.squeezed(rows, target.above(step.lasting(session.tape.graph()) + results));
    }
    if let Some(Tiling { tiled, .. }) = session.step.as_mut().map(|it| &mut it.tiling) {
        for tiled in tiled.iter_mut().filter(|it| widths.contains(&it.width)) {
            tiled.tile_rows = tiled.tile_rows.max(rows.min(tiled.rows));
        }
    }
    Ok(rows)
}

/// Makes room for `bytes` that are taken in the middle of an event, as by a sweep in backward.
pub fn make_room<B: Backend>(session: &mut Session<B>, bytes: Bytes) -> Done<(), B> {
    session.sample()?;
    let Some(step) = session.step.as_ref() else { return Ok(()) };
    // A measurement of the event has these bytes in it already.
    match step.cursor().is_some() {
        true => session.make_room(bytes),
        false => session.make_room(bytes + step.reserved_but_unused(session.tape.graph())),
    }
}

/// A sweep has ended. It took the time `repeated` for tiles that had been made before.
pub fn note_sweep<B: Backend>(session: &mut Session<B>, repeated: Nanos) {
    if let Some(step) = &mut session.step {
        step.note_overhead(repeated, HostWork::NONE);
        step.tiling.has_swept = true;
    }
}

/// How a sweep in forward is recorded. `work` tells it from others.
pub fn intent<B: Backend>(
    session: &Session<B>,
    (work, signature): (Digest, Signature),
    site: Site,
    repeats: bool,
) -> Intent {
    let is_replayable = repeats && session.is_recording();
    Intent { work, signature, site, is_replayable, returns_fresh: true, ..Intent::default() }
}
