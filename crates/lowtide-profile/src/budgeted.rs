//! What a budget would do with emulated steps that do not fit as they are.

use std::fmt;

use lowtide_offload::Link;
use lowtide_plan::{Effort, PlanError, Planner, Problem};
use lowtide_timeline::{Action, Kind, Trace};
use lowtide_units::{Bytes, Nanos};

const MOST_FORWARDS: u64 = 16;
/// A backward takes about two forwards.
const FORWARDS_IN_A_STEP: u64 = 3;

/// The options of a `Budget`.
#[derive(Clone, Copy, Debug)]
pub struct BudgetTerms {
    /// As a total, if it is a size.
    pub limit: Option<Bytes>,
    /// The most that it may offload.
    pub host: Bytes,
}

/// How the steps would fit.
#[derive(Clone, Copy, Debug)]
pub struct Budgeted {
    /// What would be in host memory.
    pub host: Bytes,
    /// The extra time, as a share of the plain step's.
    pub slowdown: f64,
}

/// The most that weights, gradients and optimizer state come to, and the largest of them.
#[derive(Default)]
struct Lasting {
    weights: Bytes,
    gradients: Bytes,
    state: Bytes,
    largest: Bytes,
}

impl Lasting {
    fn of(trace: &Trace) -> Lasting {
        let (mut most, mut live) = (Lasting::default(), [Bytes::ZERO; 3]);
        for event in &trace.events {
            let (Action::Alloc(id) | Action::Free(id)) = event.action else { continue };
            let (block, is_new) = (&trace.blocks[id.0 as usize], event.action == Action::Alloc(id));
            let (live, peak) = match block.kind {
                Kind::Weights => (&mut live[0], &mut most.weights),
                Kind::Gradients => (&mut live[1], &mut most.gradients),
                Kind::Optimizer => (&mut live[2], &mut most.state),
                _ => continue,
            };
            *live = if is_new { *live + Bytes(block.size) } else { live.above(Bytes(block.size)) };
            peak.raise_to(*live);
            most.largest.raise_to(Bytes(block.size));
        }
        most
    }
}

/// The most that `problem` needs at once besides what stays to its end, and what it starts from.
fn working_set(problem: &Problem) -> (Bytes, Bytes) {
    // The events before these are the last optimizer step's.
    let first = problem.events.iter().position(|event| !event.makes.is_empty()).unwrap_or(0);
    let (mut working, mut staying) = (Bytes::ZERO, Bytes::MAX);
    for event in problem.events[first..].iter().rev() {
        staying = staying.min(event.idle);
        working.raise_to(event.busy.above(staying));
    }
    (working, staying)
}

impl Budgeted {
    /// For steps with this `floor`, of which `problem` is the most demanding. `None` unless they
    /// are sure to fit.
    pub fn new(
        (problem, floor): (&Problem, Bytes),
        trace: &Trace,
        capacity: Bytes,
        terms: BudgetTerms,
    ) -> Result<Option<Budgeted>, PlanError> {
        // Reserved memory runs above active memory.
        let room = (capacity - capacity / 9).min(terms.limit.unwrap_or(Bytes::MAX));
        let (forward, planner) = (problem.forward_cost(), Planner::new(problem, Effort::Quick));
        let share = |delay: Nanos| delay.share_of(forward * FORWARDS_IN_A_STEP);
        if floor <= room {
            let delay = planner.within(room, MOST_FORWARDS)?.map(|it| it.outcome.delay);
            return Ok(delay.map(|it| Budgeted { host: Bytes::ZERO, slowdown: share(it) }));
        }
        let (Lasting { weights, gradients, state, largest }, (working, start)) =
            (Lasting::of(trace), working_set(problem));
        // A copy of the largest weight, its gradient, and the windows for transfers.
        let needed = start.above(weights + state) + working + largest * 2 + room / 4;
        let lasting = weights + gradients + state;
        let host = (needed + lasting).above(room);
        if needed > room || host > terms.host {
            return Ok(None);
        }
        // State leaves first, and its transfers are not hidden. Gradients are clipped too.
        let (state, left) = (state.min(host), host.above(state));
        let (gradients, weights) = (gradients.min(left), left.above(gradients));
        let streaming = Link::BUS.nanos(weights * FORWARDS_IN_A_STEP);
        let waits =
            Link::BUS.nanos(state + gradients * 3) + streaming.above(forward * FORWARDS_IN_A_STEP);
        Ok(Some(Budgeted { host, slowdown: share(forward + waits) }))
    }
}

impl fmt::Display for Budgeted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("The budget recomputes activations")?;
        if self.host > Bytes::ZERO {
            write!(f, " and keeps about {} in host memory, at 25 GB/s", self.host)?;
        }
        write!(f, ", which makes a step about {:.0}% slower.", 100.0 * self.slowdown)
    }
}
