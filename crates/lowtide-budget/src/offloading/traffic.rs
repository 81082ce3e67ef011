//! Follows the transfers of a step: what is on its way out, and what is fetched for each use.

use std::collections::VecDeque;

use lowtide_offload::{Lane, Link, Name, Prefetcher, Timeline};
use lowtide_plan::{OpId, Position, ValueId};
use lowtide_tape::{Away, Backend, Mover, Standing};
use lowtide_units::{Bytes, Nanos};
use rustc_hash::FxHashMap;

use crate::error::Done;
use crate::session::Session;
use crate::step::Step;

/// The window for fetching is at most one part in this many of the limit.
const LARGEST_WINDOW: u64 = 5;
/// That for sending is one part in this many of what the last iteration sent, and of the limit.
const SENDING_WINDOW: u64 = 32;

/// A replay with more inputs gets no copies.
const MOST_LENT: usize = 6;

#[derive(Default)]
pub(super) struct Traffic {
    pub timeline: Timeline,
    prefetcher: Prefetcher,
    /// The saved values that have left in this iteration, in order, and the place of each block.
    saved: Vec<Away>,
    places: FxHashMap<u64, u32>,
    /// What is on its way out, oldest first, and when each arrives.
    sending: VecDeque<(Bytes, Option<u64>, Nanos)>,
    sending_window: Bytes,
    /// See [`super::Lessons::slack`].
    pub slack: Bytes,
    /// What the iteration has sent, what of that was saved, and the timeline's work when it began.
    sent: Bytes,
    saved_bytes: Bytes,
    start: Nanos,
    /// The bytes that it has used of what is away.
    used: Bytes,
    /// What the step has written to a tier.
    pub written: Bytes,
    /// The timeline's work at each position of forward that saved something.
    marks: Vec<(Position, Nanos)>,
    /// The mark that backward has reached, and the work of the node that is running.
    reached: Option<(Nanos, Nanos)>,
    /// The windows have had to be closed.
    is_cramped: bool,
}

impl Traffic {
    pub fn begin_step(&mut self, link: Link) {
        (self.timeline, self.written) = Default::default();
        self.timeline.link = link;
    }

    /// What the windows hold in reserve, beyond the copies that the meter sees.
    pub fn padding(&self) -> Bytes {
        self.prefetcher.unused() + self.sending_window.above(self.in_flight())
    }

    pub fn windows(&self) -> Bytes {
        self.prefetcher.window() + self.sending_window
    }

    pub fn saved_bytes(&self) -> Bytes {
        self.saved_bytes
    }

    /// Whether backward could fetch `bytes` more beside its kernels. It will fetch what forward has
    /// sent, and the same weights again.
    pub fn has_slack(&self, bytes: Bytes) -> bool {
        let link = self.timeline.link;
        !link.overlaps
            || link.nanos(self.sent + self.used + bytes / 2) <= self.timeline.work() - self.start
    }

    pub fn note_blocking(&mut self, bytes: Bytes) {
        self.timeline.block(bytes);
        self.written += bytes;
    }

    fn in_flight(&self) -> Bytes {
        self.sending.iter().map(|it| it.0).sum()
    }

    /// A gradient, or the saved value in this `block`, has set out.
    pub fn note_send<B: Backend>(
        &mut self,
        mover: &mut dyn Mover<B>,
        bytes: Bytes,
        block: Option<u64>,
    ) -> Result<(), B::Error> {
        if let Some(block) = block {
            self.places.insert(block, self.saved.len() as u32);
            self.saved.push(Away { block, bytes });
            self.saved_bytes += bytes;
        }
        (self.sent, self.written) = (self.sent + bytes, self.written + bytes);
        self.sending.push_back((bytes, block, self.timeline.transfer(Lane::Out, bytes)));
        self.finish_sends(mover, self.sending_window)
    }

    /// Waits for the oldest, until at most `most` bytes are on their way.
    pub fn finish_sends<B: Backend>(
        &mut self,
        mover: &mut dyn Mover<B>,
        most: Bytes,
    ) -> Result<(), B::Error> {
        while self.in_flight() > most
            && let Some((_, _, arrival)) = self.sending.pop_front()
        {
            self.timeline.wait_until(arrival);
            mover.finish_send()?;
        }
        Ok(())
    }

    fn name_of(&self, block: u64) -> Name {
        self.places.get(&block).map_or(Name::Lasting(block), |&place| Name::Saved(place))
    }

    fn drop_copies<B: Backend>(
        &self,
        mover: &mut dyn Mover<B>,
        names: Vec<Name>,
    ) -> Result<(), B::Error> {
        let blocks = names.into_iter().filter_map(|name| block_of(&self.saved, name));
        // All of them, even after an error.
        Vec::from_iter(blocks.map(|block| mover.drop_copy(block))).into_iter().collect()
    }

    fn note_use<B: Backend>(
        &mut self,
        mover: &mut dyn Mover<B>,
        away: Away,
    ) -> Result<(), B::Error> {
        self.used += away.bytes;
        let (name, saved) = (self.name_of(away.block), &self.saved);
        let is_away = |name| block_of(saved, name).is_some_and(|block| mover.is_away(block));
        let transfers = self.prefetcher.note_use((name, away.bytes), &mut self.timeline, is_away);
        self.drop_copies(mover, transfers.dropped)?;
        let mut has_room = true;
        for name in transfers.started {
            let block = block_of(&self.saved, name).filter(|_| has_room);
            has_room = block.map_or(Ok(false), |block| mover.start_copy(block))?;
            if !has_room {
                self.prefetcher.forget(name);
            }
        }
        Ok(())
    }

    fn forget<B: Backend>(&mut self, mover: &mut dyn Mover<B>, block: u64) -> Result<(), B::Error> {
        self.prefetcher.forget(self.name_of(block));
        mover.drop_copy(block)
    }

    fn close<B: Backend>(&mut self, mover: &mut dyn Mover<B>) -> Result<(), B::Error> {
        let (copies, sent) = (self.prefetcher.close(), self.finish_sends(mover, Bytes::ZERO));
        self.sending_window = Bytes::ZERO;
        self.drop_copies(mover, copies).and(sent)
    }
}

fn block_of(saved: &[Away], name: Name) -> Option<u64> {
    match name {
        Name::Lasting(block) => Some(block),
        Name::Saved(place) => saved.get(place as usize).map(|it| it.block),
    }
}

/// Work is about to read a storage that is away. Its copy is then on its way, room permitting, and
/// so are those that come next. [`release`] follows, once the reader has it.
pub fn fetch<B: Backend>(session: &mut Session<B>, away: Away) -> Done<(), B> {
    // A measurement of the event has the copy in it already, unless that is new.
    let is_new =
        |it: &&Step<B>| it.cursor().is_none() || !it.learned().offloading.lasting.has_settled();
    let step = session.step.as_deref().filter(is_new);
    let reserved = step.map_or(Bytes::ZERO, |it| it.reserved_but_unused(session.tape.graph()));
    fetch_beside(session, away, reserved)
}

/// The same, for work that takes `reserved` bytes besides.
fn fetch_beside<B: Backend>(session: &mut Session<B>, away: Away, reserved: Bytes) -> Done<(), B> {
    let copies = session.standing().is_some_and(|it| it.copies);
    let window = session.offloading().map(|it| it.traffic.prefetcher.window());
    // Its checksum needs room as a result's does.
    session.step.iter_mut().for_each(|step| step.note_result(away.bytes, false));
    if copies && Some(away.bytes) > window {
        session.sample()?;
        session.offload_if_short(away.bytes + reserved, away.bytes)?;
        session.evict_for(away.bytes + reserved)?;
        session.step.iter_mut().for_each(|step| step.reserve_more(away.bytes));
    }
    session.transfer(|mover, offloading| offloading.traffic.note_use(mover, away))
}

/// Lets go of a copy that is too large for the window.
pub fn release<B: Backend>(session: &mut Session<B>, away: Away) -> Done<(), B> {
    match session.offloading().is_some_and(|it| away.bytes > it.traffic.prefetcher.window()) {
        true => before_write(session, away),
        false => Ok(()),
    }
}

/// A storage that is away is about to be written, so its copy is of no more use.
pub fn before_write<B: Backend>(session: &mut Session<B>, away: Away) -> Done<(), B> {
    session.transfer(|mover, offloading| offloading.traffic.forget(mover, away.block))
}

/// Has kernels wait for all that is on its way out.
pub fn finish_sends<B: Backend>(session: &mut Session<B>) -> Done<(), B> {
    session.transfer(|mover, offloading| offloading.traffic.finish_sends(mover, Bytes::ZERO))
}

/// Kernels have waited for so many bytes that were not prefetched.
pub fn note_blocking<B: Backend>(session: &mut Session<B>, bytes: Bytes) {
    session.offloading().into_iter().for_each(|it| it.traffic.timeline.block(bytes));
}

impl<B: Backend> Session<B> {
    /// An iteration is about to be recorded.
    pub(crate) fn open_windows(&mut self) -> Done<(), B> {
        if !self.is_offloading() {
            return Ok(());
        }
        let (may_send, Some(Standing { link, copies, .. })) = (self.may_send(), self.standing())
        else {
            return Ok(());
        };
        let Some(judge) = self.step.as_ref().map(|step| step.judge()) else { return Ok(()) };
        let room = judge.target().map_or(Bytes::MAX, |target| judge.shown(target));
        self.transfer(|mover, offloading| {
            offloading.saved.begin_iteration();
            let traffic = &mut offloading.traffic;
            traffic.close(mover)?;
            let room = if traffic.is_cramped { room / 8 } else { room };
            // An accelerator reads a file only while its kernels wait.
            let prefetches = link.overlaps || !copies;
            traffic.prefetcher.begin(if prefetches { room / LARGEST_WINDOW } else { Bytes::ZERO });
            let largest = traffic.saved.iter().map(|it| it.bytes).max().unwrap_or_default();
            traffic.slack = if copies { (largest * 2).min(room / 16) } else { Bytes::ZERO };
            let wanted = (traffic.sent / SENDING_WINDOW).max(largest * 2);
            if may_send && link.overlaps {
                traffic.sending_window = wanted.min(room / LARGEST_WINDOW / 2);
            }
            (traffic.saved, traffic.places, traffic.marks, traffic.reached) = Default::default();
            (traffic.sent, traffic.saved_bytes, traffic.used) = Default::default();
            traffic.start = traffic.timeline.work();
            Ok(())
        })
    }

    /// The iteration needs the windows' room. If it `is_cramped`, so will the next ones.
    pub(super) fn close_windows(&mut self, is_cramped: bool) -> Done<(), B> {
        if self.offloading().is_none_or(|it| it.traffic.windows() == Bytes::ZERO) {
            return Ok(());
        }
        self.transfer(|mover, offloading| {
            offloading.traffic.is_cramped |= is_cramped;
            offloading.traffic.close(mover)
        })
    }

    /// A backward or a block is over, and anything may be written from here on. So every transfer
    /// ends and is compared. If the iteration `is_whole`, the next one will follow its order.
    pub(crate) fn end_transfers(&mut self, is_whole: bool) -> Done<(), B> {
        if !self.is_offloading() {
            return Ok(());
        }
        self.transfer(|mover, offloading| {
            let traffic = &mut offloading.traffic;
            let copies = traffic.prefetcher.end(is_whole);
            let closed = traffic.drop_copies(mover, copies).and(traffic.close(mover));
            let confirmed = closed.and_then(|()| mover.confirm(&|_| !is_whole));
            confirmed.and(mover.settle(true))
        })
    }

    /// Waits for the comparisons of the transfers so far, and raises if one failed.
    pub(crate) fn settle_transfers(&mut self) -> Done<(), B> {
        match self.is_offloading() {
            true => self.transfer(|mover, _| mover.settle(false)),
            false => Ok(()),
        }
    }

    /// Backward's hooks may write to weights, so a copy that no later one will vouch for is
    /// compared with its tier now.
    pub(crate) fn confirm_copies(&mut self) -> Done<(), B> {
        if !self.is_offloading() {
            return Ok(());
        }
        self.transfer(|mover, offloading| {
            let traffic = &offloading.traffic;
            mover.confirm(&|block| traffic.prefetcher.will_fetch_again(traffic.name_of(block)))
        })
    }

    /// Kernels run for so long.
    pub(crate) fn note_work(&mut self, cost: Nanos) {
        self.offloading().into_iter().for_each(|it| it.traffic.timeline.run(cost));
    }

    /// Autograd saves a tensor at this position.
    pub(crate) fn note_saving(&mut self, position: Position) {
        if self.is_offloading()
            && let Some(traffic) = self.offloading().map(|it| &mut it.traffic)
            && traffic.marks.last().is_none_or(|it| it.0 < position)
        {
            traffic.marks.push((position, traffic.timeline.work()));
        }
    }

    /// Backward has come to a node that saved at this position. It is taken to need as long as its
    /// forward did, as for frozen weights, so the waits are rather too long than too short.
    pub(crate) fn note_node(&mut self, position: Position) {
        let Some(traffic) = self.offloading().map(|it| &mut it.traffic) else { return };
        let place = traffic.marks.partition_point(|it| it.0 < position);
        let Some(&(_, mark)) = traffic.marks.get(place) else { return };
        let (later, running) = traffic.reached.unwrap_or((traffic.timeline.work(), Nanos::ZERO));
        traffic.timeline.run(running);
        traffic.reached = Some((mark.min(later), later.above(mark)));
    }

    /// `op` is about to run again. A compiled graph may read more weights than the device holds,
    /// so it reads them where they are.
    pub(crate) fn fetch_inputs(&mut self, op: OpId) -> Done<(), B> {
        if !self.is_offloading() {
            return Ok(());
        }
        let inputs = self.tape.graph()[op].inputs.clone();
        let is_lookup = self.tape.store().recipe(op).is_lookup;
        for input in &inputs {
            let Some(away) = self.locate(input.value)? else { continue };
            // A saved value stays away too: a chain, such as a residual sum, may read them all.
            if input.overwritten || !self.is_addressable(away) {
                self.fetch_saved(input.value)?;
            } else if inputs.len() <= MOST_LENT && !is_lookup {
                fetch_beside(self, away, self.tape.graph()[op].growth)?;
                let lent = self
                    .tape
                    .with_mover(input.value, |it, buffer| it.lend_copy(buffer, away.block));
                release(self, away)?;
                lent?;
            }
        }
        Ok(())
    }

    /// Where `id` is, once it has arrived, if it is away.
    fn locate(&mut self, id: ValueId) -> Done<Option<Away>, B> {
        if !self.tape.store().is_root(id) || !self.is_offloading() {
            return Ok(None);
        }
        let found = self.tape.with_mover(id, |mover, buffer| mover.find(buffer))?.flatten();
        let sending = self.offloading().map(|it| &it.traffic.sending);
        let Some((away, sending)) = found.zip(sending) else { return Ok(found) };
        if let Some(place) = sending.iter().position(|it| it.1 == Some(away.block)) {
            let later = sending.iter().skip(place + 1).map(|it| it.0).sum();
            self.transfer(|mover, offloading| offloading.traffic.finish_sends(mover, later))?;
        }
        Ok(found)
    }

    /// Whether kernels can read it where it is. An accelerator's cannot read a file.
    fn is_addressable(&mut self, away: Away) -> bool {
        self.tape.backend().mover().is_some_and(|mover| mover.is_away(away.block))
    }

    /// Brings `id` back for good, if this iteration has sent it away.
    pub(crate) fn fetch_saved(&mut self, id: ValueId) -> Done<(), B> {
        let found = self.locate(id)?;
        let places = self.offloading().map(|it| &it.traffic.places);
        let Some(away) = found.filter(|it| places.is_some_and(|all| all.contains_key(&it.block)))
        else {
            return Ok(());
        };
        if self.standing().is_some_and(|it| it.copies) {
            self.tape.locks().lock(id);
            let made = self.make_room(away.bytes);
            self.tape.locks().unlock(id);
            made?;
            self.tape.set_offloaded(id, false);
            self.tracer_mut().into_iter().for_each(|tracer| tracer.note_arrival(away.bytes));
        }
        self.transfer(|mover, offloading| offloading.traffic.note_use(mover, away))?;
        self.tape.with_mover(id, |mover, buffer| mover.adopt_copy(buffer, away.block))?;
        before_write(self, away)
    }
}
