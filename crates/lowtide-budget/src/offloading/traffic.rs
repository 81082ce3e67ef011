//! The accounts of a step's transfers: what is on its way out, and which copies the window holds.

use std::collections::VecDeque;
use std::mem::take;

use lowtide_offload::{Lane, Name, Prefetcher, Timeline, window_for};
use lowtide_plan::Position;
use lowtide_tape::{Away, Backend, Mover, Standing};
use lowtide_units::{Bytes, Nanos};
use rustc_hash::FxHashMap;

/// The window for fetching is at most one part in this many of the limit.
const LARGEST_WINDOW: u64 = 5;
/// That for sending is one part in this many of what the last iteration sent, and of the limit.
const SENDING_WINDOW: u64 = 32;
/// A transfer beside the kernels is taken to cost one part in this many of its time, for its checksum.
const HIDDEN_SHARE: u64 = 16;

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
    /// What a plan could have moved in the last forward, with room in the tier and time on the link.
    pub movable: Bytes,
    /// What the iteration has offered its plan to move: all of it, and the largest.
    offered: (Bytes, Bytes),
    /// What a plan had moved when it could move no more, if that has ever happened.
    pub most_moved: Option<Bytes>,
    /// The plan has moved some of it.
    has_moved: bool,
    /// What the windows would take besides, if a plan began to move saved values.
    pub room_for_moves: Bytes,
    /// Kernels wait for a larger transfer, since no window holds two.
    largest_hidden: Bytes,
    /// The windows have had to be closed.
    pub is_cramped: bool,
    /// That of the first whole iteration, which has no windows. Under `"min"` it stands for a limit.
    pub first_peak: Option<Bytes>,
}

impl Traffic {
    /// An iteration begins, which has so much `room`, or is to take as little as it can. Unless it
    /// `may_send`, nothing will leave in it.
    pub fn begin_iteration(&mut self, standing: Standing, room: Option<Bytes>, may_send: bool) {
        let Standing { link, copies, .. } = standing;
        // Windows that grew with what is streamed could take more than the step itself.
        let (room, largest_window) = match room {
            None if copies => (self.first_peak.unwrap_or_default(), self.prefetcher.least_window()),
            _ => (room.unwrap_or(Bytes::MAX), Bytes::MAX),
        };
        let divisor = if self.is_cramped { 8 } else { 1 };
        let (room, largest_window) = (room / divisor, largest_window / divisor);
        // An accelerator reads a file only while its kernels wait.
        let prefetches = link.overlaps || !copies;
        let most = if prefetches { largest_window.min(room / LARGEST_WINDOW) } else { Bytes::ZERO };
        let largest = self.saved.iter().map(|it| it.bytes).max().unwrap_or_default();
        // A plan depends on the windows. They go by what it was offered, so as not to depend on it.
        let (offered, is_moving) = (take(&mut self.offered), take(&mut self.has_moved));
        let (total, most_offered) = if is_moving { offered } else { Default::default() };
        self.prefetcher.begin(window_for(total, most_offered), most);
        let sending =
            |total: Bytes, largest: Bytes| (total / SENDING_WINDOW).max(largest * 2).min(most / 2);
        let slack =
            |largest: Bytes| if copies { (largest * 2).min(room / 16) } else { Bytes::ZERO };
        self.slack = slack(largest.max(most_offered));
        if (may_send || is_moving) && link.overlaps {
            self.sending_window = sending(self.sent.max(total), largest.max(most_offered));
        }
        self.largest_hidden = if link.overlaps { most / 2 } else { Bytes::ZERO };
        let (total, largest) = offered;
        let windows = window_for(total, largest).min(most) + sending(total, largest);
        let is_new = copies && !is_moving;
        self.room_for_moves =
            if is_new { windows.above(self.windows()) + slack(largest) } else { Bytes::ZERO };
        (self.saved, self.places, self.marks, self.reached) = Default::default();
        (self.sent, self.saved_bytes, self.used) = Default::default();
        self.start = self.timeline.work();
    }

    /// Forward is over, in which the plan has `moved` so many bytes.
    pub fn end_forward(&mut self, Standing { link, room, .. }: Standing, moved: Bytes) {
        let in_time = link.bytes_in(self.timeline.work() - self.start);
        let in_time = in_time.above(self.used + self.sent.above(moved));
        self.movable =
            room.saturating_add(moved).min(if link.overlaps { in_time } else { Bytes::MAX });
        self.movable = self.movable.min(self.most_moved.unwrap_or(Bytes::MAX));
        (self.offered.0, self.has_moved) = (self.offered.0.min(self.movable), moved > Bytes::ZERO);
    }

    /// If the iteration `is_whole`, the next one will follow its order.
    pub fn end_iteration<B: Backend>(
        &mut self,
        mover: &mut dyn Mover<B>,
        is_whole: bool,
    ) -> Result<(), B::Error> {
        let copies = self.prefetcher.end(is_whole);
        self.drop_copies(mover, copies).and(self.close(mover))
    }

    pub fn note_offer(&mut self, bytes: Bytes) {
        self.offered = (self.offered.0 + bytes, self.offered.1.max(bytes));
    }

    /// The kernels' time that one transfer of a saved value takes.
    pub fn cost_of(&self, bytes: Bytes) -> Nanos {
        self.timeline.link.nanos(bytes)
            / if bytes <= self.largest_hidden { HIDDEN_SHARE } else { 1 }
    }

    /// The most that prefetched copies may take.
    pub fn window(&self) -> Bytes {
        self.prefetcher.window()
    }

    /// Whether this iteration has sent `block` away.
    pub fn has_sent(&self, block: u64) -> bool {
        self.places.contains_key(&block)
    }

    /// What has set out after `block`, if that is still on its way.
    pub fn sent_after(&self, block: u64) -> Option<Bytes> {
        let place = self.sending.iter().position(|it| it.1 == Some(block))?;
        Some(self.sending.iter().skip(place + 1).map(|it| it.0).sum())
    }

    pub fn will_fetch_again(&self, block: u64) -> bool {
        self.prefetcher.will_fetch_again(self.name_of(block))
    }

    /// Autograd saves a tensor at this position.
    pub fn note_saving(&mut self, position: Position) {
        if self.marks.last().is_none_or(|it| it.0 < position) {
            self.marks.push((position, self.timeline.work()));
        }
    }

    /// Backward has come to a node that saved at this position. It is taken to need as long as its
    /// forward did, as for frozen weights, so the waits are rather too long than too short.
    pub fn note_node(&mut self, position: Position) {
        let place = self.marks.partition_point(|it| it.0 < position);
        let Some(&(_, mark)) = self.marks.get(place) else { return };
        let (later, running) = self.reached.unwrap_or((self.timeline.work(), Nanos::ZERO));
        self.timeline.run(running);
        self.reached = Some((mark.min(later), later.above(mark)));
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

    pub fn note_use<B: Backend>(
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

    pub fn forget<B: Backend>(
        &mut self,
        mover: &mut dyn Mover<B>,
        block: u64,
    ) -> Result<(), B::Error> {
        self.prefetcher.forget(self.name_of(block));
        mover.drop_copy(block)
    }

    pub fn close<B: Backend>(&mut self, mover: &mut dyn Mover<B>) -> Result<(), B::Error> {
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
