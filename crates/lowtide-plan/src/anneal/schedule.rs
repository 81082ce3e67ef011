//! A set of replays that can be edited, measured and rolled back in microseconds.
//!
//! Lifetimes follow from the replays: each use is served by the latest copy, which lives until
//! its last use. Memory at an event is the copies that live through it, which are ranges in a
//! [`Skyline`], plus a *local* part for the replays and the copies that begin or end there.

use lowtide_units::{Bytes, Nanos};
use smallvec::SmallVec;

use super::skyline::Skyline;
use crate::graph::{Graph, OpId, ValueId};
use crate::problem::Problem;
use crate::work::Work;

/// What it takes to add or remove a replay, to find a value's lifetimes, to change them, and to
/// measure an event for each of its replays.
const EDIT_STEPS: u64 = 8;
const LIFETIME_STEPS: u64 = 6;
const CHANGE_STEPS: u64 = 20;
const REPLAY_STEPS: u64 = 4;

/// A run of events over which the planner pays for a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub from: u32,
    /// Its last use.
    pub to: u32,
    /// A replay makes it at `from`; otherwise it is released just before.
    pub born: bool,
}

impl Span {
    /// The first event that it lives through.
    pub fn start(self) -> u32 {
        self.from + u32::from(self.born)
    }
}

/// The value is held from the end of event `from` until just before event `to`.
#[derive(Clone, Copy)]
struct Hold {
    from: u32,
    to: u32,
    released: bool,
}

type Spans = SmallVec<[Span; 2]>;

#[derive(Clone, Default)]
struct Life {
    holds: SmallVec<[Hold; 2]>,
    /// The events that need it or replay a reader, sorted, with repeats.
    uses: SmallVec<[u32; 4]>,
    spans: Spans,
}

pub(super) struct Schedule<'a> {
    pub problem: &'a Problem,
    pub graph: &'a Graph,
    pub work: &'a Work<'a>,
    /// The ops replayed at each event, in the order of first runs.
    pub stages: Vec<Vec<OpId>>,
    /// The events at which each op is replayed, sorted.
    runs: Vec<SmallVec<[u32; 2]>>,
    lives: Vec<Life>,
    local: Vec<i64>,
    pub skyline: Skyline,
    pub cost: Nanos,
    /// Since the last commit: each replay added (true) or removed, and what measuring replaced.
    pub edits: Vec<(OpId, u32, bool)>,
    measured_edits: usize,
    old_spans: Vec<(ValueId, Spans)>,
    old_local: Vec<(u32, i64)>,
    stale_values: Vec<ValueId>,
    stale_events: Vec<u32>,
    /// For each value, the last call of `local_peak` in which it was live.
    live_in: Vec<u64>,
    calls: u64,
}

impl<'a> Schedule<'a> {
    /// `None` if `replays` leave some use without a copy.
    pub fn new(problem: &'a Problem, replays: &[Vec<OpId>], work: &'a Work<'a>) -> Option<Self> {
        let (graph, events) = (&problem.graph, &problem.events);
        let mut lives = vec![Life::default(); graph.values().len()];
        for (now, event) in (0..).zip(events) {
            let ends = event
                .released
                .iter()
                .map(|v| (v, true))
                .chain(event.lost.iter().map(|v| (v, false)));
            for (value, released) in ends {
                if let Some(hold) =
                    lives[value.index()].holds.last_mut().filter(|it| it.to == u32::MAX)
                {
                    (hold.to, hold.released) = (now, released);
                }
            }
            event.needs.iter().for_each(|value| lives[value.index()].uses.push(now));
            for value in event.needs.iter().chain(&event.makes) {
                let holds = &mut lives[value.index()].holds;
                if holds.last().is_none_or(|hold| hold.to != u32::MAX) {
                    holds.push(Hold { from: now, to: u32::MAX, released: false });
                }
            }
        }
        let mut schedule = Schedule {
            problem,
            graph,
            work,
            stages: vec![Vec::new(); events.len()],
            runs: vec![SmallVec::new(); graph.ops().len()],
            live_in: vec![0; lives.len()],
            lives,
            local: events.iter().map(|event| event.busy.0 as i64).collect(),
            skyline: Skyline::new(events.iter().map(|event| event.busy.0 as i64)),
            cost: Nanos::ZERO,
            edits: Vec::new(),
            measured_edits: 0,
            old_spans: Vec::new(),
            old_local: Vec::new(),
            stale_values: graph.values().collect(),
            stale_events: Vec::new(),
            calls: 0,
        };
        for (event, ops) in (0..).zip(replays) {
            ops.iter().for_each(|&op| schedule.set(op, event, true));
        }
        let is_valid = schedule.measure();
        schedule.commit();
        is_valid.then_some(schedule)
    }

    pub fn runs(&self, op: OpId) -> &[u32] {
        &self.runs[op.index()]
    }

    pub fn uses(&self, value: ValueId) -> &[u32] {
        &self.lives[value.index()].uses
    }

    /// As of the last [`Schedule::measure`].
    pub fn spans(&self, value: ValueId) -> &[Span] {
        &self.lives[value.index()].spans
    }

    /// Whether somebody else holds `value` during the replays of `event`.
    pub fn is_held(&self, value: ValueId, event: u32) -> bool {
        self.lives[value.index()].holds.iter().any(|hold| hold.from < event && event < hold.to)
    }

    /// The event at which `value` is first made.
    pub fn first_made(&self, value: ValueId) -> u32 {
        self.lives[value.index()].holds.first().map_or(u32::MAX, |hold| hold.from)
    }

    /// The last event, up to `event`, at which a copy of `value` exists that could be kept longer.
    pub fn last_seen(&self, value: ValueId, event: u32) -> Option<u32> {
        let life = &self.lives[value.index()];
        let span =
            life.spans.iter().rfind(|span| span.from <= event).map(|span| span.to.min(event));
        match life.holds.iter().rfind(|hold| hold.from < event) {
            Some(hold) if event < hold.to => Some(event),
            Some(hold) if span.is_none_or(|seen| seen < hold.to) => {
                hold.released.then_some(hold.to)
            }
            _ => span,
        }
    }

    /// Adds or removes the replay of `op` at `event`.
    pub fn set(&mut self, op: OpId, event: u32, present: bool) {
        if self.apply(op, event, present) {
            self.edits.push((op, event, present));
        }
    }

    fn apply(&mut self, op: OpId, event: u32, present: bool) -> bool {
        let (graph, runs) = (self.graph, &mut self.runs[op.index()]);
        self.work.spend(EDIT_STEPS);
        let stage = &mut self.stages[event as usize];
        // A problem's op ids are in the order of first runs.
        let place = stage.partition_point(|&other| other < op);
        match (runs.binary_search(&event), present) {
            (Err(index), true) => {
                runs.insert(index, event);
                stage.insert(place, op);
                self.cost += graph[op].cost;
            }
            (Ok(index), false) => {
                runs.remove(index);
                stage.remove(place);
                self.cost -= graph[op].cost;
            }
            _ => return false,
        }
        for value in graph[op].operands() {
            let uses = &mut self.lives[value.index()].uses;
            let index = uses.partition_point(|&other| other < event);
            if present {
                uses.insert(index, event);
            } else {
                uses.remove(index);
            }
        }
        true
    }

    /// Brings the skyline up to date with the edits. False if some use has no copy.
    pub fn measure(&mut self) -> bool {
        let (mut values, mut events) =
            (std::mem::take(&mut self.stale_values), std::mem::take(&mut self.stale_events));
        for &(op, event, _) in &self.edits[self.measured_edits..] {
            values.extend(self.graph[op].operands().chain(self.graph[op].results()));
            events.push(event);
        }
        self.measured_edits = self.edits.len();
        values.sort_unstable();
        values.dedup();
        let is_valid = values.drain(..).all(|value| {
            let Some(spans) = self.lifetimes(value) else { return false };
            if spans[..] != *self.spans(value) {
                let old = self.replace_spans(value, spans, &mut |event| events.push(event));
                self.old_spans.push((value, old));
            }
            true
        });
        events.sort_unstable();
        events.dedup();
        for event in events.drain(..).filter(|_| is_valid) {
            let (old, new) = (self.local[event as usize], self.local_peak(event));
            if old != new {
                self.old_local.push((event, old));
                self.replace_local(event, new);
            }
        }
        (self.stale_values, self.stale_events) = (values, events);
        is_valid
    }

    pub fn commit(&mut self) {
        self.edits.clear();
        self.measured_edits = 0;
        self.old_spans.clear();
        self.old_local.clear();
    }

    pub fn roll_back(&mut self) {
        while let Some((op, event, present)) = self.edits.pop() {
            self.apply(op, event, !present);
        }
        while let Some((value, spans)) = self.old_spans.pop() {
            self.replace_spans(value, spans, &mut |_| {});
        }
        while let Some((event, local)) = self.old_local.pop() {
            self.replace_local(event, local);
        }
        self.measured_edits = 0;
    }

    fn replace_local(&mut self, event: u32, local: i64) {
        let old = std::mem::replace(&mut self.local[event as usize], local);
        self.skyline.add(event, event + 1, local - old);
    }

    /// Tells `touched` of each event whose local part may change.
    fn replace_spans(
        &mut self,
        value: ValueId,
        new: Spans,
        touched: &mut impl FnMut(u32),
    ) -> Spans {
        self.work.spend(CHANGE_STEPS);
        let bytes = self.graph[value].bytes().0 as i64;
        let old = std::mem::replace(&mut self.lives[value.index()].spans, new);
        let new = &self.lives[value.index()].spans;
        for (spans, others, bytes) in [(&old, new, -bytes), (new, &old, bytes)] {
            for span in spans.iter().filter(|span| !others.contains(span)) {
                self.skyline.add(span.start(), span.to, bytes);
                [span.from, span.to].into_iter().for_each(&mut *touched);
            }
        }
        old
    }

    fn lifetimes(&self, value: ValueId) -> Option<Spans> {
        let life = &self.lives[value.index()];
        self.work.spend(LIFETIME_STEPS + life.uses.len() as u64 / 2);
        let mut births = self.runs(self.graph[value].producer()?).iter().copied().peekable();
        let mut uses = life.uses.iter().copied().peekable();
        let mut spans = Spans::new();
        for (index, hold) in life.holds.iter().enumerate() {
            while births.next_if(|&event| event < hold.to).is_some() {}
            while uses.next_if(|&event| event < hold.to).is_some() {}
            let end = life.holds.get(index + 1).map_or(u32::MAX, |next| next.from);
            let mut copy =
                hold.released.then_some(Span { from: hold.to, to: hold.to, born: false });
            let mut is_used = false;
            loop {
                let birth = births.next_if(|&event| event <= end);
                while let Some(event) =
                    uses.next_if(|&event| event <= end && birth.is_none_or(|b| event < b))
                {
                    (copy.as_mut()?.to, is_used) = (event, true);
                }
                spans.extend(copy.filter(|copy| copy.born || is_used));
                let Some(birth) = birth else { break };
                copy = Some(Span { from: birth, to: birth, born: true });
            }
        }
        Some(spans)
    }

    /// The event's peak, less the copies that live through it. It walks the replays backwards.
    fn local_peak(&mut self, now: u32) -> i64 {
        let (graph, event) = (self.graph, &self.problem.events[now as usize]);
        let ops = &self.stages[now as usize];
        if ops.is_empty() {
            return event.busy.0 as i64;
        }
        self.work.spend(REPLAY_STEPS * ops.len() as u64);
        self.calls += 1;
        let spans = |value: ValueId| self.lives[value.index()].spans.iter();
        let (live_in, call) = (&mut self.live_in, self.calls);
        let mut live = Bytes::ZERO;
        for value in ops.iter().flat_map(|&op| graph[op].results()) {
            if spans(value).any(|span| span.born && span.from == now && span.to > now) {
                live_in[value.index()] = call;
                live += graph[value].bytes();
            }
        }
        let mut peak = event.busy + live;
        let ends_here = |value: ValueId| spans(value).any(|span| span.to == now);
        for &value in event.needs.iter().filter(|&&value| ends_here(value)) {
            live_in[value.index()] = call;
            live += graph[value].bytes();
        }
        for &op in ops.iter().rev() {
            for value in graph[op].results() {
                if std::mem::take(&mut live_in[value.index()]) == call {
                    live -= graph[value].bytes();
                }
            }
            let mut copies = Bytes::ZERO;
            for input in &graph[op].inputs {
                let (index, bytes) = (input.value.index(), graph[input.value].bytes());
                if live_in[index] != call && ends_here(input.value) {
                    live_in[index] = call;
                    live += bytes;
                } else if input.overwritten {
                    copies += bytes;
                }
            }
            peak = peak.max(event.idle + live + graph[op].growth + copies);
        }
        peak.0 as i64
    }
}
