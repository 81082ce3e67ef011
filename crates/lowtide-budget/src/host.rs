//! What a step costs its host, which has to keep ahead of an accelerator.
//!
//! The times are those that `benchmarks/host.py` finds on the mock GPU. They are fixed, since a plan
//! should not change with the noise of a timer. Where the host is what a step waits for, only their
//! ratios matter.

use lowtide_plan::{Action, Plan, Problem, ValueMap};
use lowtide_units::Nanos;

/// What lowtide itself spends to run an op again, on any device.
pub(crate) const REPLAY_COST: Nanos = Nanos(20_000);
/// What it spends to record an op, or to serve a node.
const EVENT_COST: Nanos = Nanos(60_000);
/// A plain step's time for each op of its forward, with that op's part of the backward.
const PLAIN_OP_COST: Nanos = Nanos(65_000);
/// Queuing one op's kernels.
const LAUNCH_COST: Nanos = Nanos(10_000);
/// Queuing one checksum, with its share of its page.
const CHECKSUM_COST: Nanos = Nanos(10_000);
/// Queuing the several kernels that store a value in another form, or that load it.
const CONVERSION_COST: Nanos = Nanos(100_000);

/// How much there is of each kind of lowtide's own work.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HostWork {
    pub events: u64,
    /// Ops that run again.
    pub replays: u64,
    /// Values that are checksummed as they are freed, and again as they come back.
    pub checked: u64,
    pub conversions: u64,
}

impl HostWork {
    pub const REPLAY: HostWork = HostWork { replays: 1, ..HostWork::NONE };
    pub const CHECK: HostWork = HostWork { checked: 1, ..HostWork::NONE };
    pub const CONVERSION: HostWork = HostWork { conversions: 1, ..HostWork::NONE };
    pub const NONE: HostWork = HostWork { events: 0, replays: 0, checked: 0, conversions: 0 };

    /// All that following `plan` takes, but for its events.
    pub fn of(problem: &Problem, plan: &Plan) -> HostWork {
        let mut is_needed = ValueMap::<bool>::default();
        problem.events.iter().flat_map(|it| &it.needs).for_each(|&value| is_needed[value] = true);
        let mut work = HostWork::NONE;
        for &action in plan.stages().iter().flat_map(|it| it.before.iter().chain(&it.after)) {
            work.add(match action {
                Action::Run(op) => {
                    let needed = problem.graph[op].results().filter(|&value| is_needed[value]);
                    HostWork { checked: needed.count() as u64, ..HostWork::REPLAY }
                }
                Action::Store(_, form) if form.is_on_device() => HostWork::CONVERSION,
                Action::Load(_, form) if form.is_on_device() => {
                    HostWork { checked: form.is_exact().into(), ..HostWork::CONVERSION }
                }
                _ => HostWork::NONE,
            });
        }
        work
    }

    pub fn add(&mut self, other: HostWork) {
        self.events += other.events;
        self.replays += other.replays;
        self.checked += other.checked;
        self.conversions += other.conversions;
    }

    /// What it takes besides its kernels. A device that `is_synchronous` queues nothing.
    pub fn nanos(self, is_synchronous: bool) -> Nanos {
        let queuing = LAUNCH_COST * self.replays + CHECKSUM_COST * (2 * self.checked);
        let queuing = queuing + CONVERSION_COST * self.conversions;
        let own = EVENT_COST * self.events + REPLAY_COST * self.replays;
        if is_synchronous { own } else { own + queuing }
    }
}

/// The host's time for a plain step whose forward has so many `ops`.
pub(crate) fn plain_nanos(ops: u64) -> Nanos {
    PLAIN_OP_COST * ops
}

/// The same for a step that is recorded, with so many fixed `events`, and replays nothing.
pub(crate) fn recorded_nanos(ops: u64, events: u64) -> Nanos {
    plain_nanos(ops) + EVENT_COST * events
}
