//! A set of replays that can be edited, measured and rolled back in microseconds.
//!
//! Lifetimes follow from the replays: each use is served by the latest copy, which lives until
//! its last use. Memory at a step is the copies that live through it, which are ranges in a
//! [`Skyline`], plus a *local* part for the replays and the copies that begin or end there.

use smallvec::SmallVec;

use super::skyline::Skyline;
use crate::graph::{Graph, OpId, ValueId};
use crate::problem::Problem;

/// A stretch of steps over which the planner pays for a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub from: u32,
    /// Its last use.
    pub to: u32,
    /// A replay makes it at `from`; otherwise it is offered just before.
    pub born: bool,
}

impl Span {
    /// The first step that it lives through.
    pub fn start(self) -> u32 {
        self.from + u32::from(self.born)
    }
}

/// The value is held from the end of step `from` until just before step `to`.
#[derive(Clone, Copy)]
struct Hold {
    from: u32,
    to: u32,
    offered: bool,
}

type Spans = SmallVec<[Span; 2]>;

#[derive(Clone, Default)]
struct Life {
    holds: SmallVec<[Hold; 2]>,
    /// The steps that need it or replay a reader, sorted, with repeats.
    uses: SmallVec<[u32; 4]>,
    spans: Spans,
}

pub(super) struct Schedule<'a> {
    pub problem: &'a Problem,
    pub graph: &'a Graph,
    /// The ops replayed at each step, in the order of first runs.
    pub stages: Vec<Vec<OpId>>,
    /// The steps at which each op is replayed, sorted.
    runs: Vec<SmallVec<[u32; 2]>>,
    lives: Vec<Life>,
    local: Vec<i64>,
    pub skyline: Skyline,
    pub cost: u64,
    /// Since the last commit: each replay added (true) or removed, and what measuring replaced.
    pub edits: Vec<(OpId, u32, bool)>,
    measured_edits: usize,
    old_spans: Vec<(ValueId, Spans)>,
    old_local: Vec<(u32, i64)>,
    stale_values: Vec<ValueId>,
    stale_steps: Vec<u32>,
    /// For each value, the last call of `local_peak` in which it was live.
    live_in: Vec<u64>,
    calls: u64,
}

impl<'a> Schedule<'a> {
    /// `None` if `replays` leave some use without a copy.
    pub fn new(problem: &'a Problem, replays: &[Vec<OpId>]) -> Option<Self> {
        let (graph, steps) = (&problem.graph, &problem.steps);
        let mut lives = vec![Life::default(); graph.values().len()];
        for (now, step) in (0..).zip(steps) {
            let ends =
                step.offers.iter().map(|v| (v, true)).chain(step.losses.iter().map(|v| (v, false)));
            for (value, offered) in ends {
                if let Some(hold) =
                    lives[value.index()].holds.last_mut().filter(|it| it.to == u32::MAX)
                {
                    (hold.to, hold.offered) = (now, offered);
                }
            }
            step.needs.iter().for_each(|value| lives[value.index()].uses.push(now));
            for value in step.needs.iter().chain(&step.makes) {
                let holds = &mut lives[value.index()].holds;
                if holds.last().is_none_or(|hold| hold.to != u32::MAX) {
                    holds.push(Hold { from: now, to: u32::MAX, offered: false });
                }
            }
        }
        let mut schedule = Schedule {
            problem,
            graph,
            stages: vec![Vec::new(); steps.len()],
            runs: vec![SmallVec::new(); graph.ops().len()],
            live_in: vec![0; lives.len()],
            lives,
            local: steps.iter().map(|step| step.busy as i64).collect(),
            skyline: Skyline::new(steps.iter().map(|step| step.busy as i64)),
            cost: 0,
            edits: Vec::new(),
            measured_edits: 0,
            old_spans: Vec::new(),
            old_local: Vec::new(),
            stale_values: graph.values().collect(),
            stale_steps: Vec::new(),
            calls: 0,
        };
        for (step, ops) in (0..).zip(replays) {
            ops.iter().for_each(|&op| schedule.set(op, step, true));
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

    /// Whether somebody else holds `value` during the replays of `step`.
    pub fn is_held(&self, value: ValueId, step: u32) -> bool {
        self.lives[value.index()].holds.iter().any(|hold| hold.from < step && step < hold.to)
    }

    /// The step at which `value` is first made.
    pub fn first_made(&self, value: ValueId) -> u32 {
        self.lives[value.index()].holds.first().map_or(u32::MAX, |hold| hold.from)
    }

    /// The last step, up to `step`, at which a copy of `value` exists that could be kept longer.
    pub fn last_seen(&self, value: ValueId, step: u32) -> Option<u32> {
        let life = &self.lives[value.index()];
        let span = life.spans.iter().rfind(|span| span.from <= step).map(|span| span.to.min(step));
        match life.holds.iter().rfind(|hold| hold.from < step) {
            Some(hold) if step < hold.to => Some(step),
            Some(hold) if span.is_none_or(|seen| seen < hold.to) => hold.offered.then_some(hold.to),
            _ => span,
        }
    }

    /// Adds or removes the replay of `op` at `step`.
    pub fn set(&mut self, op: OpId, step: u32, present: bool) {
        if self.apply(op, step, present) {
            self.edits.push((op, step, present));
        }
    }

    fn apply(&mut self, op: OpId, step: u32, present: bool) -> bool {
        let (graph, runs) = (self.graph, &mut self.runs[op.index()]);
        let stage = &mut self.stages[step as usize];
        // A problem's op ids are in the order of first runs.
        let place = stage.partition_point(|&other| other < op);
        match (runs.binary_search(&step), present) {
            (Err(index), true) => {
                runs.insert(index, step);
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
            let index = uses.partition_point(|&other| other < step);
            if present {
                uses.insert(index, step);
            } else {
                uses.remove(index);
            }
        }
        true
    }

    /// Brings the skyline up to date with the edits. False if some use has no copy.
    pub fn measure(&mut self) -> bool {
        let (mut values, mut steps) =
            (std::mem::take(&mut self.stale_values), std::mem::take(&mut self.stale_steps));
        for &(op, step, _) in &self.edits[self.measured_edits..] {
            values.extend(self.graph[op].operands().chain(self.graph[op].results()));
            steps.push(step);
        }
        self.measured_edits = self.edits.len();
        values.sort_unstable();
        values.dedup();
        let is_valid = values.drain(..).all(|value| {
            let Some(spans) = self.lifetimes(value) else { return false };
            if spans[..] != *self.spans(value) {
                let old = self.replace_spans(value, spans, &mut |step| steps.push(step));
                self.old_spans.push((value, old));
            }
            true
        });
        steps.sort_unstable();
        steps.dedup();
        for step in steps.drain(..).filter(|_| is_valid) {
            let (old, new) = (self.local[step as usize], self.local_peak(step));
            if old != new {
                self.old_local.push((step, old));
                self.replace_local(step, new);
            }
        }
        (self.stale_values, self.stale_steps) = (values, steps);
        is_valid
    }

    pub fn commit(&mut self) {
        self.edits.clear();
        self.measured_edits = 0;
        self.old_spans.clear();
        self.old_local.clear();
    }

    pub fn roll_back(&mut self) {
        while let Some((op, step, present)) = self.edits.pop() {
            self.apply(op, step, !present);
        }
        while let Some((value, spans)) = self.old_spans.pop() {
            self.replace_spans(value, spans, &mut |_| {});
        }
        while let Some((step, local)) = self.old_local.pop() {
            self.replace_local(step, local);
        }
        self.measured_edits = 0;
    }

    fn replace_local(&mut self, step: u32, local: i64) {
        let old = std::mem::replace(&mut self.local[step as usize], local);
        self.skyline.add(step, step + 1, local - old);
    }

    /// Tells `touched` of each step whose local part may change.
    fn replace_spans(
        &mut self,
        value: ValueId,
        new: Spans,
        touched: &mut impl FnMut(u32),
    ) -> Spans {
        let bytes = self.graph[value].bytes() as i64;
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
        let mut births = self.runs(self.graph[value].producer()?).iter().copied().peekable();
        let mut uses = life.uses.iter().copied().peekable();
        let mut spans = Spans::new();
        for (index, hold) in life.holds.iter().enumerate() {
            while births.next_if(|&step| step < hold.to).is_some() {}
            while uses.next_if(|&step| step < hold.to).is_some() {}
            let end = life.holds.get(index + 1).map_or(u32::MAX, |next| next.from);
            let mut copy = hold.offered.then_some(Span { from: hold.to, to: hold.to, born: false });
            let mut is_used = false;
            loop {
                let birth = births.next_if(|&step| step <= end);
                while let Some(step) =
                    uses.next_if(|&step| step <= end && birth.is_none_or(|b| step < b))
                {
                    (copy.as_mut()?.to, is_used) = (step, true);
                }
                spans.extend(copy.filter(|copy| copy.born || is_used));
                let Some(birth) = birth else { break };
                copy = Some(Span { from: birth, to: birth, born: true });
            }
        }
        Some(spans)
    }

    /// The step's peak, less the copies that live through it. It walks the replays backwards.
    fn local_peak(&mut self, now: u32) -> i64 {
        let (graph, step) = (self.graph, &self.problem.steps[now as usize]);
        let ops = &self.stages[now as usize];
        if ops.is_empty() {
            return step.busy as i64;
        }
        self.calls += 1;
        let spans = |value: ValueId| self.lives[value.index()].spans.iter();
        let (live_in, call) = (&mut self.live_in, self.calls);
        let mut live = 0;
        for value in ops.iter().flat_map(|&op| graph[op].results()) {
            if spans(value).any(|span| span.born && span.from == now && span.to > now) {
                live_in[value.index()] = call;
                live += graph[value].bytes();
            }
        }
        let mut peak = step.busy + live;
        let ends_here = |value: ValueId| spans(value).any(|span| span.to == now);
        for &value in step.needs.iter().filter(|&&value| ends_here(value)) {
            live_in[value.index()] = call;
            live += graph[value].bytes();
        }
        for &op in ops.iter().rev() {
            for value in graph[op].results() {
                if std::mem::take(&mut live_in[value.index()]) == call {
                    live -= graph[value].bytes();
                }
            }
            let mut copies = 0;
            for input in &graph[op].inputs {
                let (index, bytes) = (input.value.index(), graph[input.value].bytes());
                if live_in[index] != call && ends_here(input.value) {
                    live_in[index] = call;
                    live += bytes;
                } else if input.overwritten {
                    copies += bytes;
                }
            }
            peak = peak.max(step.idle + live + graph[op].growth + copies);
        }
        peak as i64
    }
}
