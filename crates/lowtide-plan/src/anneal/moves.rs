//! The edits that annealing tries: cut a lifetime, merge two, or shift a replay.

use fastrand::Rng;
use lowtide_units::Bytes;

use super::schedule::Schedule;
use crate::graph::{OpId, ValueId};

/// How many values are drawn in search of one that is live at a given event.
const DRAWS: usize = 60;
/// A cut replays at most this many ops beyond those that it must.
const LONGEST_CHAIN: usize = 48;

pub(super) struct Moves {
    pub random: Rng,
    /// Values, each as often as its size deserves.
    lottery: Vec<ValueId>,
    /// The latest event, up to each, at which replays are allowed.
    slot_at: Vec<u32>,
    /// Holds every replay, and some that have been removed since.
    replays: Vec<(OpId, u32)>,
    stack: Vec<(OpId, u32)>,
}

impl Moves {
    pub fn new(schedule: &Schedule) -> Moves {
        let graph = schedule.graph;
        let weight = |value: ValueId| (graph[value].bytes().0 as f64).sqrt();
        let mean = graph.values().map(weight).sum::<f64>() / graph.values().len() as f64;
        let tickets =
            |value| std::iter::repeat_n(value, (3.0 * weight(value) / mean).ceil() as usize);
        let slots = (0..).zip(&schedule.problem.events).scan(0, |slot, (now, event)| {
            *slot = if event.may_replay { now } else { *slot };
            Some(*slot)
        });
        let lottery = graph.values().flat_map(tickets).collect();
        let (random, slot_at) = (Rng::with_seed(0), slots.collect());
        let mut moves = Moves { random, lottery, slot_at, replays: Vec::new(), stack: Vec::new() };
        moves.list_replays(schedule);
        moves
    }

    pub fn list_replays(&mut self, schedule: &Schedule) -> &[(OpId, u32)] {
        self.replays.clear();
        for (event, ops) in (0..).zip(&schedule.stages) {
            self.replays.extend(ops.iter().map(|&op| (op, event)));
        }
        &self.replays
    }

    /// Takes note of edits that are about to be committed.
    pub fn accept(&mut self, schedule: &Schedule) {
        self.replays
            .extend(schedule.edits.iter().filter(|edit| edit.2).map(|edit| (edit.0, edit.1)));
    }

    fn some_replay(&mut self, schedule: &Schedule) -> Option<(OpId, u32)> {
        while !self.replays.is_empty() {
            let index = self.random.usize(..self.replays.len());
            let (op, event) = self.replays[index];
            if schedule.runs(op).contains(&event) {
                return Some((op, event));
            }
            self.replays.swap_remove(index);
        }
        None
    }

    /// Frees some value across an event that is above `level`, and makes it again afterwards.
    pub fn cut(&mut self, schedule: &mut Schedule, level: i64) -> Option<()> {
        let peak = schedule.skyline.event_above(level, self.random.u64(..));
        let value = (0..DRAWS).find_map(|_| {
            let value = *self.random.choice(&self.lottery)?;
            let spans = schedule.spans(value);
            spans.iter().any(|span| span.from <= peak && peak < span.to).then_some(value)
        })?;
        let uses = schedule.uses(value);
        let next_use = *uses.get(uses.partition_point(|&event| event <= peak))?;
        let op = schedule.graph[value].producer()?;
        let event = self.moment(schedule, op, peak + 1, next_use);
        self.add(schedule, op, event, peak)
    }

    /// Keeps a value instead of making it again.
    pub fn merge(&mut self, schedule: &mut Schedule) -> Option<()> {
        let (op, event) = self.some_replay(schedule)?;
        self.remove(schedule, op, event);
        Some(())
    }

    /// Makes a value again sooner or later than now.
    pub fn shift(&mut self, schedule: &mut Schedule) -> Option<()> {
        let (op, event) = self.some_replay(schedule)?;
        let graph = schedule.graph;
        let uses = || graph[op].results().flat_map(|value| schedule.uses(value)).copied();
        let earliest = uses().filter(|&other| other < event).max().unwrap_or(0);
        // Now and then the older copy is left to serve the first use.
        let after = event + u32::from(self.random.u8(..4) == 0);
        let latest = uses().filter(|&other| other >= after).min()?;
        let earliest = if self.random.u8(..4) == 0 { earliest } else { earliest + 1 };
        let new = Some(self.moment(schedule, op, earliest.min(latest), latest))
            .filter(|&new| new != event)?;
        self.add(schedule, op, new, event.min(new.saturating_sub(1)))?;
        self.remove(schedule, op, event);
        Some(())
    }

    /// A promising event in `earliest..=latest`: the last, or one at which an input is at hand.
    fn moment(&mut self, schedule: &Schedule, op: OpId, earliest: u32, latest: u32) -> u32 {
        let input = self.random.choice(&schedule.graph[op].inputs).map(|input| input.value);
        let event = match self.random.u8(..8) {
            0 => self.random.u32(earliest..=latest),
            1..4 => input.and_then(|value| schedule.last_seen(value, latest)).unwrap_or(latest),
            _ => latest,
        };
        self.slot_at[if event < earliest { latest } else { event } as usize]
    }

    /// Replays `op` at `event`, along with some of the inputs that would have to live across `peak`.
    fn add(&mut self, schedule: &mut Schedule, op: OpId, event: u32, peak: u32) -> Option<()> {
        let graph = schedule.graph;
        let is_made = graph[op].results().all(|value| schedule.first_made(value) < event);
        if !is_made || !schedule.problem.events[event as usize].may_replay {
            return None;
        }
        let first_edit = schedule.edits.len();
        let eagerness = [0.0, 0.5, 0.8, 1.0][self.random.usize(..4)];
        let freed: Bytes = graph[op].results().map(|value| graph[value].bytes()).sum();
        let mut ops_left = LONGEST_CHAIN;
        schedule.set(op, event, true);
        let mut next = first_edit;
        while let Some(&(op, ..)) = schedule.edits.get(next) {
            for value in graph[op].operands() {
                let chance = match schedule.last_seen(value, event) {
                    None => 1.0,
                    Some(seen) if seen == event || ops_left == 0 => 0.0,
                    Some(seen) if seen > peak || graph[value].bytes() * 8 < freed => {
                        eagerness / 8.0
                    }
                    Some(_) => eagerness,
                };
                if chance > 0.0 && self.random.f32() < chance {
                    ops_left = ops_left.saturating_sub(1);
                    schedule.set(graph[value].producer()?, event, true);
                }
            }
            next += 1;
        }
        // The new copies may have taken over all the uses of older ones.
        for &(op, ..) in &schedule.edits[first_edit..] {
            self.stack
                .extend(schedule.runs(op).iter().rfind(|&&run| run < event).map(|&run| (op, run)));
        }
        self.sweep(schedule);
        Some(())
    }

    pub fn remove(&mut self, schedule: &mut Schedule, op: OpId, event: u32) {
        self.take_out(schedule, op, event);
        self.sweep(schedule);
    }

    fn take_out(&mut self, schedule: &mut Schedule, op: OpId, event: u32) {
        schedule.set(op, event, false);
        for producer in schedule.graph[op].operands().filter_map(|it| schedule.graph[it].producer())
        {
            let source = schedule.runs(producer).iter().rfind(|&&run| run <= event);
            self.stack.extend(source.map(|&run| (producer, run)));
        }
    }

    /// Removes the replays on the stack whose results nobody uses, and so on up their inputs.
    fn sweep(&mut self, schedule: &mut Schedule) {
        while let Some((op, event)) = self.stack.pop() {
            let runs = schedule.runs(op);
            let Ok(index) = runs.binary_search(&event) else { continue };
            let served = event..runs.get(index + 1).copied().unwrap_or(u32::MAX);
            let is_used = |value| {
                !schedule.is_held(value, event)
                    && schedule.uses(value).iter().any(|it| served.contains(it))
            };
            if !schedule.graph[op].results().any(is_used) {
                self.take_out(schedule, op, event);
            }
        }
    }
}
