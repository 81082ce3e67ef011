//! What a step adds up for its report: peaks, costs, notes and what held the memory.

use lowtide_offload::Timeline;
use lowtide_tape::{Backend, Tape, Work};
use lowtide_text::{Note, Offloaded, Offloading, Quantized, Stage, StepSummary};
use lowtide_units::{Bytes, Nanos};

use crate::device::DeviceProfile;
use crate::host::{self, HostWork};
use crate::moment::Moment;
use crate::report::Costs;
use crate::stopwatch::Stopwatch;
use crate::tiling::Tiling;
use crate::trace::Trace;
use crate::verdict::Judge;

pub(crate) struct Totals {
    /// The peak so far, without its shares, which the tape has.
    peak: Moment,
    /// The last time that an op or a backward raised, with the makers' clock then.
    error: Option<(Moment, u64)>,
    plain_peak: Bytes,
    /// The forward ops of all its iterations.
    ops: u64,
    costs: Costs,
    stopwatch: Stopwatch,
    /// Whether every recorded iteration followed a plan.
    is_planned: Option<bool>,
    has_passed_through: bool,
    /// The most that one compiled region returned.
    largest_compiled: Bytes,
    notes: Vec<Note>,
    /// The most that has been off the device.
    offloaded: Offloaded,
    /// The weights and state that have left it in this step.
    departed: Bytes,
}

impl Totals {
    pub fn new(baseline: Bytes, since: u64) -> Self {
        Totals {
            peak: Moment { total: baseline, baseline, since, ..Moment::default() },
            error: None,
            plain_peak: baseline,
            ops: 0,
            costs: Costs::default(),
            stopwatch: Stopwatch::start(),
            is_planned: None,
            has_passed_through: false,
            largest_compiled: Bytes::ZERO,
            notes: Vec::new(),
            offloaded: Offloaded::default(),
            departed: Bytes::ZERO,
        }
    }

    pub fn note(&mut self, note: Note) {
        let is_alike = |known: &Note| match (known, &note) {
            (Note::NotOffloaded(_), Note::NotOffloaded(_)) => true,
            _ => *known == note,
        };
        self.notes.extend((!self.notes.iter().any(is_alike)).then_some(note));
    }

    pub fn note_offloaded(&mut self, held: Offloaded) {
        self.offloaded.raise_to(held);
    }

    pub fn note_departure(&mut self, bytes: Bytes) {
        self.departed += bytes;
    }

    /// A compiled region has returned `bytes`.
    pub fn note_compiled(&mut self, bytes: Bytes) {
        self.largest_compiled.raise_to(bytes);
    }

    /// An op has taken `cost`, and has been known to take as little as `least`.
    pub fn note_op(&mut self, cost: Nanos, least: Nanos) {
        self.stopwatch.note_op(cost, least);
    }

    pub fn note_overhead(&mut self, kernels: Nanos, work: HostWork) {
        self.costs.kernels += kernels;
        self.costs.host.add(work);
    }

    /// A plain step would be using `bytes` now.
    pub fn note_plain_usage(&mut self, bytes: Bytes) {
        self.plain_peak.raise_to(bytes);
    }

    /// An iteration that was taken to repeat `trace` has gone unrecorded.
    pub fn note_passthrough(&mut self, trace: &Trace) {
        self.has_passed_through = true;
        self.ops += trace.forward_ops;
        self.costs.forward += trace.forward_cost;
    }

    pub fn note_recorded(&mut self, trace: &Trace, is_planned: bool) {
        self.is_planned = Some(is_planned && self.is_planned != Some(false));
        self.costs.forward += trace.forward_cost;
        self.costs.host.events += trace.fixed_count;
        self.ops += trace.forward_ops;
    }

    /// Whether the tape has seen none of the step's iterations, all of which passed through.
    pub fn is_unrecorded(&self) -> bool {
        self.has_passed_through && self.is_planned.is_none()
    }

    /// The running work has taken memory from `settled` to a new peak of `total`.
    pub fn note_peak<B: Backend>(
        &mut self,
        tape: &mut Tape<B>,
        (settled, total): (Bytes, Bytes),
        is_updating: bool,
    ) {
        tape.mark_peak();
        let stage = match tape.makers().work() {
            _ if is_updating => Stage::Update,
            Work::Op(_) => Stage::Forward,
            Work::Node(_) => Stage::Backward,
        };
        (self.peak.settled, self.peak.total, self.peak.departed) = (settled, total, self.departed);
        (self.peak.stage, self.peak.maker) = (stage, tape.makers().current());
    }

    pub fn note_error<B: Backend>(&mut self, tape: &Tape<B>, total: Bytes, stage: Stage) {
        let moment = Moment { maker: tape.makers().current(), ..self.now(tape, total, stage) };
        self.error = Some((moment, tape.makers().clock()));
    }

    pub fn peak<B: Backend>(&self, tape: &Tape<B>) -> Moment {
        let departed_since = self.departed - self.peak.departed;
        Moment { shares: tape.store().holdings().at_peak(), departed_since, ..self.peak }
    }

    /// With `total` bytes in use, and no work running.
    pub fn now<B: Backend>(&self, tape: &Tape<B>, total: Bytes, stage: Stage) -> Moment {
        let shares = tape.store().holdings().now();
        Moment {
            shares,
            total,
            settled: total,
            stage,
            maker: 0,
            departed: self.departed,
            ..self.peak
        }
    }

    /// The moment of the last error, unless ops have run since.
    pub fn error<B: Backend>(&self, tape: &Tape<B>) -> Option<Moment> {
        self.error.clone().filter(|it| it.1 == tape.makers().clock()).map(|it| it.0)
    }

    pub fn notes(&self, tiling: &Tiling) -> Vec<Note> {
        let plain_rise = self.plain_peak.above(self.peak.baseline);
        let is_whole = self.largest_compiled * 2 > plain_rise;
        let whole = is_whole.then_some(Note::CompiledWhole(self.largest_compiled));
        self.notes.iter().cloned().chain(whole).chain(tiling.note(plain_rise)).collect()
    }

    pub fn summary(
        &self,
        device: &DeviceProfile,
        judge: &Judge,
        peak: Bytes,
        (quantized, tiling): (Option<Vec<Quantized>>, &Tiling),
        (timeline, written): (Timeline, Bytes),
    ) -> (StepSummary, Costs) {
        let mut costs = self.costs;
        costs.plain_host = (!device.is_synchronous()).then(|| host::plain_nanos(self.ops));
        let (elapsed, on_host) = (self.stopwatch.at_best_pace(), costs.on_host(costs.host));
        costs.plain = match device.is_synchronous() {
            true => elapsed.above(costs.kernels + on_host).max(elapsed / 4).max(costs.forward),
            // Where ops are not timed, a backward is taken to cost two forwards.
            false => costs.forward * 3,
        };
        (costs.waits, costs.moves_to_disk) = (timeline.waits(), !timeline.link.overlaps);
        if device.is_synchronous() {
            // The page cache may be faster than the link, and then the step's own time bounds the waits.
            let plain = costs.plain.above(costs.waits).max(costs.forward * 3).min(costs.plain);
            (costs.waits, costs.plain) = (costs.plain - plain, plain);
        }
        let offloading = Offloading {
            held: self.offloaded,
            wait_seconds: costs.waits.0 as f64 / 1e9,
            written: if self.offloaded.disk > Bytes::ZERO { written } else { Bytes::ZERO },
            seconds: self.stopwatch.seconds(),
        };
        let summary = StepSummary {
            device: device.name.clone(),
            kind: judge.kind(),
            limit: judge.reported_limit(peak),
            peak: judge.shown(peak),
            plain_peak: judge.shown(self.plain_peak),
            recomputed_ops: costs.host.replays,
            slowdown: costs.slowdown(costs.kernels, on_host),
            offloading,
            planned: self.is_planned == Some(true),
            quantized,
            tiled: tiling.tiled(),
            counting: device.counting,
            notes: self.notes(tiling),
        };
        (summary, costs)
    }
}
