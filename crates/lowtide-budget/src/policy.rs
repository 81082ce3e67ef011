//! What to keep, what to make early, and how much to free.
//!
//! Whatever the policy, a value that is missing is replayed on demand and room is made as the meter
//! requires. So a plan that does not suit the iteration costs time, but never a result or the limit.

use lowtide_plan::{Form, OpId, ValueId};
use lowtide_tape::{Backend, Tape};
use lowtide_units::Bytes;

use crate::phase::Backward;
use crate::regions::Regions;
use crate::step::Step;
use crate::trace::Cursor;

/// The distance to a handle that this backward has passed, or will never reach.
const FAR: u64 = 1 << 30;

/// What the policy goes by, apart from any step.
#[derive(Default)]
pub(crate) struct Preferences {
    /// Free everything that can be, however small and however much room there is.
    force_replay: bool,
    /// For a backward after its step has ended: the most to keep of what it replays.
    leftover_cap: Option<Bytes>,
    /// The sums of the sizes, and of their squares, of the saved values that could be freed.
    sizes: (f64, f64),
}

impl Preferences {
    pub fn forces_replay(&self) -> bool {
        self.force_replay
    }

    pub fn set_force_replay(&mut self, force_replay: bool) {
        self.force_replay = force_replay;
    }

    pub fn note_saved(&mut self, bytes: Bytes) {
        self.sizes = (self.sizes.0 + bytes.0 as f64, self.sizes.1 + (bytes.0 as f64).powi(2));
    }

    pub fn forget_sizes(&mut self) {
        self.sizes = (0.0, 0.0);
    }

    /// A step has ended with `saved` bytes waiting for a backward, of which it `kept` some.
    pub fn cap_leftovers(&mut self, saved: Bytes, kept: Bytes) {
        self.leftover_cap = (saved > kept).then(|| kept.max(self.least_allowance(saved)));
    }

    /// What to keep of `saved` bytes when aiming for the lowest peak. With three extra forwards, a
    /// chain of `n` equal values can be reversed with about the cube root of `6n`.
    fn least_allowance(&self, saved: Bytes) -> Bytes {
        let typical = self.sizes.1 / self.sizes.0.max(1.0);
        Bytes((typical * (6.0 * saved.0 as f64 / typical.max(1.0)).cbrt()) as u64)
    }

    /// The same with one extra forward, which takes about the square root of `4n`.
    fn comfort(&self, saved: Bytes) -> Bytes {
        let typical = self.sizes.1 / self.sizes.0.max(1.0);
        Bytes((2.0 * (typical * saved.0 as f64).sqrt()) as u64).min(saved)
    }
}

enum Mode<'a, B: Backend> {
    /// No budget is open, so only the user's checkpoint regions free anything.
    Checkpoint,
    /// Keeps what backward will ask for, until memory runs short.
    Online(&'a Step<B>),
    Planned(&'a Step<B>, Cursor<'a>),
}

/// The policy at one moment.
pub(crate) struct Policy<'a, B: Backend> {
    mode: Mode<'a, B>,
    tape: &'a Tape<B>,
    regions: &'a Regions,
    backward: Option<&'a Backward>,
    preferences: &'a Preferences,
}

impl<'a, B: Backend> Policy<'a, B> {
    pub fn new(
        step: Option<&'a Step<B>>,
        tape: &'a Tape<B>,
        regions: &'a Regions,
        backward: Option<&'a Backward>,
        preferences: &'a Preferences,
    ) -> Self {
        let mode = match step.map(|step| (step, step.cursor())) {
            None => Mode::Checkpoint,
            Some((step, None)) => Mode::Online(step),
            Some((step, Some(cursor))) => Mode::Planned(step, cursor),
        };
        Policy { mode, tape, regions, backward, preferences }
    }

    pub fn is_planned(&self) -> bool {
        matches!(self.mode, Mode::Planned(..))
    }

    /// By how much the aim would be passed if `need` more bytes were allocated.
    pub fn excess(&self, need: Bytes) -> Bytes {
        let evictable = self.tape.graph().evictable_bytes();
        let (Mode::Online(step) | Mode::Planned(step, _)) = self.mode else {
            return self.preferences.leftover_cap.map_or(Bytes::ZERO, |cap| evictable.above(cap));
        };
        let quantizer =
            step.quantizer.as_ref().filter(|_| self.backward.is_none() && step.tracer().is_some());
        let wanted = step.meter().now() + need + quantizer.map_or(Bytes::ZERO, |it| it.room());
        // Below a peak that has been reached anyway, keeping more costs nothing.
        let least = || {
            wanted.above(step.meter().peak()).min(evictable.above(self.kept_at_least(step, need)))
        };
        match step.judge().target().zip(step.judge().utmost()) {
            Some((target, _)) if step.is_over_budget() => wanted.above(target).min(least()),
            Some((target, utmost)) if target < utmost && wanted > target => {
                wanted.above(target).min(self.surplus()).max(wanted.above(utmost))
            }
            Some((target, _)) => wanted.above(target),
            None if self.is_planned() => Bytes::ZERO,
            None => least(),
        }
    }

    /// What to keep of the saved values so as not to thrash.
    pub fn allowance(&self) -> Bytes {
        self.preferences.least_allowance(self.tape.store().plain_saved_bytes())
    }

    /// What to keep of them where each replay would fetch its weights again.
    pub fn comfort(&self) -> Bytes {
        self.preferences.comfort(self.tape.store().plain_saved_bytes())
    }

    /// What is kept beyond the [allowance](Policy::allowance).
    pub fn surplus(&self) -> Bytes {
        self.tape.graph().evictable_bytes().above(self.allowance())
    }

    /// What to keep at a new peak, when aiming for the lowest. It is somewhat under the allowance,
    /// less what the work in hand takes, to stay below a checkpoint around each block.
    fn kept_at_least(&self, step: &Step<B>, need: Bytes) -> Bytes {
        let saved = self.tape.store().plain_saved_bytes();
        let most = self.allowance() / 4 * 3;
        let Some(tracer) = step.tracer() else { return most };
        let in_hand = step.meter().now().above(self.tape.graph().evictable_bytes()) + need;
        let left = most.above(in_hand.above(tracer.trace().start));
        // In forward, keeping too little costs one more forward, as when logits take all the room.
        // In backward it costs one for each layer, so some of the blocks' inputs always stay.
        if self.backward.is_some() { left.max((most / 3).min(saved / 16)) } else { left }
    }

    /// Roughly how many ops away the next unpack of `id` is.
    pub fn distance(&self, id: ValueId) -> Option<u64> {
        if self.tape.forms().lossy_copy_of(id).is_some() {
            return None;
        }
        let now = self.backward.map_or(self.tape.graph().next_position(), |it| it.position);
        let tensor = self.tensor_and_form(id).0;
        let waiting = self.tape.saved().waiting(tensor);
        match waiting.partition_point(|&(_, position)| position <= now) {
            0 => self.tape.store().is_saved(tensor).then_some(FAR),
            reachable => Some(now.since(waiting[reachable - 1].1)),
        }
    }

    /// Whether the user's checkpoint leaves no choice but to free `id`, now that it is released.
    pub fn must_free(&self, id: ValueId) -> bool {
        self.backward.is_none() && self.regions.is_internal(self.tape.graph(), id)
    }

    /// Whether to hold on to a private value while no replay is running.
    pub fn keeps_when_idle(&self, id: ValueId) -> bool {
        let (store, forms) = (self.tape.store(), self.tape.forms());
        let was_just_used = store.is_saved(id) && self.tape.saved().waiting(id).is_empty();
        let has_exact_form = || forms.exact_copy_of(id).is_some();
        match self.backward {
            // Its last handle is about to go, so a checksum would be wasted.
            Some(backward) if was_just_used && !backward.request.retains_graph => true,
            Some(_) if was_just_used => self.plan_keeps(id).unwrap_or(!store.is_replayed(id)),
            None if self.preferences.force_replay || self.must_free(id) => false,
            // A mask goes first, since its bits take little room and bring it back cheaply.
            None if has_exact_form() && self.is_under_pressure() && !self.is_planned() => false,
            _ => self.worth_keeping(id),
        }
    }

    /// Whether to hold on to a value that a replay has finished with.
    pub fn worth_keeping(&self, id: ValueId) -> bool {
        if let Some(keeps) = self.plan_keeps(id) {
            return keeps;
        }
        let (graph, tensor) = (self.tape.graph(), self.tensor_and_form(id).0);
        let unpacking = self.backward.and_then(|backward| backward.handle);
        let is_in_scope = self
            .regions
            .span_of(tensor)
            .is_none_or(|span| unpacking.is_some_and(|it| span.contains(it)));
        // A value with several readers, such as a residual stream, makes a good checkpoint.
        let is_fork = || graph[id].readers().len() >= 2 && self.is_under_pressure();
        // A nested region's input has done its work once that region has been replayed.
        let replaying = self.backward.filter(|_| self.tape.store().is_replayed(tensor));
        let whole_from = replaying.and_then(|backward| backward.whole_from);
        let is_earlier = |op: OpId| whole_from.is_none_or(|start| graph[op].position < start);
        let is_input = || self.regions.is_input(tensor) && graph[id].readers().any(is_earlier);
        is_in_scope && (!self.tape.saved().waiting(tensor).is_empty() || is_input() || is_fork())
    }

    /// Whether the plan stores `id` in `form`.
    pub fn plans_to_store(&self, id: ValueId, form: Form) -> bool {
        matches!(self.mode, Mode::Planned(_, cursor) if cursor.keeps(id, form) == Some(true))
    }

    /// What the plan makes now, for the sake of later events.
    pub fn made_early(&self) -> Vec<ValueId> {
        let Mode::Planned(_, cursor) = self.mode else { return Vec::new() };
        let live = |(id, form)| match form {
            Form::Tensor => self.tape.graph().contains(id).then_some(id),
            _ => self.tape.forms().copy_of(id).map(|(copy, _)| copy),
        };
        cursor.made_early().filter_map(live).collect()
    }

    /// Whether a checkpoint region may be replayed in one go, given the room.
    pub fn replays_whole_regions(&self) -> bool {
        !self.is_planned() && !self.is_under_pressure()
    }

    fn is_under_pressure(&self) -> bool {
        match self.mode {
            Mode::Checkpoint => self.preferences.leftover_cap.is_some(),
            Mode::Online(step) | Mode::Planned(step, _) => step.is_under_pressure(),
        }
    }

    /// `None` if there is no plan to ask.
    fn plan_keeps(&self, id: ValueId) -> Option<bool> {
        let Mode::Planned(_, cursor) = self.mode else { return None };
        let (tensor, form) = self.tensor_and_form(id);
        cursor.keeps(tensor, form)
    }

    /// A copy is needed when its tensor is.
    fn tensor_and_form(&self, id: ValueId) -> (ValueId, Form) {
        self.tape.forms().tensor_of(id).unwrap_or((id, Form::Tensor))
    }
}
