//! Frees more when the device refuses a request, so that the step can go on.
//!
//! Where the allocator is hooked, it calls [`relieve`] from inside the request, in the middle of
//! any op of forward or backward. lowtide's own work runs while the session is in use and cannot be
//! helped that way, so it is tried again instead.

use lowtide_plan::ValueId;
use lowtide_tape::Backend;
use lowtide_units::Bytes;

use crate::error::{Done, Error};
use crate::offloading;
use crate::session::Session;

/// The first attempt frees at least one part in this many of what the step has taken, and each
/// further attempt twice as much.
const FIRST_SHARE: u64 = 32;
/// An attempt ends after the device has refused so many checksums.
const MOST_STUCK: usize = 8;
/// A block is outsize if it takes one part in this many of the step's room.
const OUTSIZE_SHARE: u64 = 16;

/// The allocator of the device on which a step runs.
pub trait Allocator<E> {
    /// Whether `error` says that it has run out of memory.
    fn is_refusal(&self, error: &E) -> bool;

    /// Sets room aside for checksums, unless some is. Nothing saved can be freed without one, and
    /// a device that refuses may have no room left at all.
    fn hold_spare(&mut self, bytes: Bytes) -> Result<(), E>;

    /// Gives that room back, as dropping this does. Returns whether there was any.
    fn release_spare(&mut self) -> bool;

    /// Gives cached segments back to the device, if a block can pin them.
    fn release_cache(&mut self) -> Result<(), E>;

    /// Until this is dropped, keeps other blocks out of the segments that those of at least
    /// `smallest` bytes leave, as far as it can.
    fn guard_segments(&mut self, smallest: Bytes);
}

/// An attempt to free memory.
struct Attempt {
    /// It ends when no more than this is in use.
    level: Bytes,
    /// Values whose checksums were refused. They are locked.
    stuck: Vec<ValueId>,
}

/// A session's dealings with refusals.
pub(crate) struct Refusals<E> {
    /// Present while a step is open on a device that can refuse.
    allocator: Option<Box<dyn Allocator<E> + Send>>,
    attempt: Option<Attempt>,
    /// The device has refused the spare room itself in this step.
    lacks_spare: bool,
    /// The size of the iteration whose segments are guarded.
    guarded: Option<Bytes>,
    releases_at_end: bool,
}

impl<E> Refusals<E> {
    pub fn new(allocator: Option<Box<dyn Allocator<E> + Send>>) -> Self {
        Refusals {
            allocator,
            attempt: None,
            lacks_spare: false,
            guarded: None,
            releases_at_end: false,
        }
    }

    pub fn is_relieving(&self) -> bool {
        self.attempt.is_some()
    }

    /// During an attempt, how many of the bytes in use `now` have yet to go.
    pub fn excess(&self, now: Bytes) -> Option<Bytes> {
        let attempt = self.attempt.as_ref()?;
        Some(if attempt.stuck.len() < MOST_STUCK { now.above(attempt.level) } else { Bytes::ZERO })
    }

    fn is_refusal(&self, error: &Error<E>) -> bool {
        matches!((error, &self.allocator), (Error::Backend(error), Some(it)) if it.is_refusal(error))
    }
}

/// The open step's device has this allocator, if it is one that can refuse.
pub fn set_allocator<B: Backend>(
    session: &mut Session<B>,
    allocator: Option<Box<dyn Allocator<B::Error> + Send>>,
) {
    session.refusals = Refusals::new(allocator);
}

/// The device has refused `request` bytes, or 0 if the size is not known, after so many earlier
/// `attempts`. Returns whether to ask again.
pub fn relieve<B: Backend>(
    session: &mut Session<B>,
    request: Bytes,
    attempts: u32,
) -> Done<bool, B> {
    session.distrust_reckoning();
    session.sample()?;
    if let Some(step) = &mut session.step {
        step.end_passthrough();
        step.learned_mut().reliance.note_setback();
    }
    let Some(before) = session.step.as_ref().map(|step| step.meter().now()) else {
        return Ok(false);
    };
    attempt(session, before, |session| free_more(session, request, attempts))?;
    Ok(session.step.as_ref().is_some_and(|step| step.meter().now() < before))
}

/// Does `work`, during which making room means freeing down to `level`.
fn attempt<B: Backend>(
    session: &mut Session<B>,
    level: Bytes,
    work: impl FnOnce(&mut Session<B>) -> Done<(), B>,
) -> Done<(), B> {
    session.refusals.attempt = Some(Attempt { level, stuck: Vec::new() });
    let done = work(session);
    for id in session.refusals.attempt.take().into_iter().flat_map(|it| it.stuck) {
        session.tape.locks().unlock(id);
    }
    done.and(session.observe())
}

fn free_more<B: Backend>(session: &mut Session<B>, request: Bytes, attempts: u32) -> Done<(), B> {
    session.refusals.allocator.as_mut().map(|allocator| allocator.release_spare());
    session.poll(true)?;
    session.observe()?;
    let has_surplus = session.policy().surplus() > Bytes::ZERO;
    let Some(step) = session.step.as_mut() else { return Ok(()) };
    let (now, capacity) = (step.meter().now(), step.judge().capacity());
    // A search for kernels asks for more than there is, and expects to be refused.
    if step.lasting(session.tape.graph()).saturating_add(request) > capacity {
        return Ok(());
    }
    let is_telling = !step.learned().autotuning.is_trial();
    if attempts == 0 && has_surplus && is_telling {
        let wanted = if request == Bytes::ZERO { Bytes::MAX } else { now + request };
        step.judge_mut().aim().note_refusal(wanted);
    }
    let share = session.tape.graph().private_bytes() / FIRST_SHARE + Bytes(1);
    let bytes = now.saturating_add(request).above(capacity).max(share);
    let level = now.above(Bytes(bytes.0.saturating_mul(1 << attempts.min(32))));
    session.refusals.attempt.iter_mut().for_each(|attempt| attempt.level = level);
    session.make_room(Bytes::ZERO)?;
    // A lower aim would not help here, since the step passes its aim to keep its allowance.
    if let Some(step) = session.step.as_mut().filter(|it| is_telling && it.is_at_work())
        && let Some(event) = step.tracer().map(|tracer| tracer.trace().digest)
        && !has_surplus
    {
        let kept = session.tape.graph().evictable_bytes();
        step.learned_mut().squeezes.merge(event, kept, Bytes::min);
    }
    Ok(())
}

/// Does `work`, which allocates about `request` bytes. After a refusal it is done again, for as
/// long as it `may_repeat` and more can be freed.
pub(crate) fn insist<B: Backend, T>(
    session: &mut Session<B>,
    request: Bytes,
    mut work: impl FnMut(&mut Session<B>) -> Done<T, B>,
    may_repeat: impl Fn(&Session<B>) -> bool,
) -> Done<T, B> {
    let mut attempts = 0;
    loop {
        match work(session) {
            Err(error) if is_refused(session, &error) && may_repeat(session) => {
                let is_relieved = relieve(session, request, attempts)?
                    || offloading::move_lasting(session, request)? > Some(Bytes::ZERO);
                if !is_relieved {
                    return Err(error);
                }
            }
            done => return done,
        }
        attempts += 1;
    }
}

/// Work between ops has failed with `error`, when it asked for so many `bytes`. Returns that error,
/// unless it is a refusal and offloading has made way for another try.
pub fn offload_after<B: Backend>(
    session: &mut Session<B>,
    error: B::Error,
    bytes: Bytes,
) -> Done<(), B> {
    let error = Error::Backend(error);
    let has_moved = is_refused(session, &error)
        && offloading::move_lasting(session, bytes)? > Some(Bytes::ZERO);
    if has_moved { Ok(()) } else { Err(error) }
}

/// Whether `error` is a refusal that freeing more could answer.
pub(crate) fn is_refused<B: Backend>(session: &Session<B>, error: &Error<B::Error>) -> bool {
    !session.refusals.is_relieving() && session.refusals.is_refusal(error)
}

/// Frees `id`, which may take a checksum. If the device refuses that, other values go first.
pub(crate) fn free<B: Backend>(session: &mut Session<B>, id: ValueId) -> Done<(), B> {
    let mut attempts = 0;
    loop {
        let error = match session.try_free(id) {
            Err(error) if session.refusals.is_refusal(&error) => error,
            done => return done,
        };
        session.tape.locks().lock(id);
        if let Some(attempt) = &mut session.refusals.attempt {
            attempt.stuck.push(id);
            return Ok(());
        }
        let is_relieved = relieve(session, Bytes::ZERO, attempts);
        session.tape.locks().unlock(id);
        if !is_relieved? {
            return Err(error);
        }
        attempts += 1;
    }
}

/// Comes before each event's work.
pub(crate) fn forestall_refusals<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    guard_segments(session)?;
    squeeze(session)?;
    hold_spare(session)
}

/// Frees as much as a refusal has once taken at this very event.
fn squeeze<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    let level = session.step.as_ref().and_then(|step| {
        let kept = step.learned().squeezes.get(step.tracer()?.trace().digest)?;
        Some(step.meter().now().above(session.tape.graph().evictable_bytes().above(kept)))
    });
    level.map_or(Ok(()), |level| attempt(session, level, |it| it.make_room(Bytes::ZERO)))
}

/// The step is over.
pub(crate) fn leave_allocator<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    let refusals = std::mem::replace(&mut session.refusals, Refusals::new(None));
    let Some(mut allocator) = refusals.allocator.filter(|_| refusals.releases_at_end) else {
        return Ok(());
    };
    allocator.release_spare();
    Ok(allocator.release_cache()?)
}

fn guard_segments<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    let Refusals { allocator, guarded, releases_at_end, .. } = &mut session.refusals;
    let Some((allocator, step)) = allocator.as_mut().zip(session.step.as_mut()) else {
        return Ok(());
    };
    let opening = step.tracer().and_then(|tracer| tracer.trace().fixed.first());
    let Some((size, room)) = opening.map(|it| it.signature.size).zip(step.judge().room()) else {
        return Ok(());
    };
    if step.judge().is_tight() && step.is_under_pressure() {
        step.learned_mut().pinning.note_tight(size);
    }
    if *guarded != Some(size)
        && let Some(care) = step.learned_mut().pinning.care_for(size)
    {
        *guarded = Some(size);
        *releases_at_end |= care.releases_at_end;
        allocator.guard_segments(room / OUTSIZE_SHARE);
        if care.releases_now {
            allocator.release_cache()?;
        }
    }
    Ok(())
}

/// Sets room aside once the step has taken so much that a refusal is in sight.
fn hold_spare<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    let wanted = session.step.as_ref().filter(|_| !session.refusals.lacks_spare).and_then(|step| {
        step.judge().spare(step.meter().now()).map(|bytes| bytes + step.device().workspace)
    });
    let Some((bytes, allocator)) = wanted.zip(session.refusals.allocator.as_mut()) else {
        return Ok(());
    };
    match allocator.hold_spare(bytes) {
        Err(error) if allocator.is_refusal(&error) => {
            session.refusals.lacks_spare = !relieve(session, bytes, 0)?;
            Ok(())
        }
        held => Ok(held?),
    }
}
