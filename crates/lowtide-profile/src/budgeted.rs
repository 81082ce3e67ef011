//! What a budget would do with emulated steps that do not fit as they are.

use std::fmt;

use lowtide_offload::Link;
use lowtide_plan::{Effort, PlanError, Planner, Problem};
use lowtide_timeline::cuda::Settings;
use lowtide_timeline::{Action, Kind, Trace};
use lowtide_units::Bytes;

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
    /// It may tile to other bits.
    pub is_inexact: bool,
}

/// The steps with their logits whole, or tiled.
pub struct Way<'a> {
    /// The most demanding iteration.
    pub problem: Option<&'a Problem>,
    pub floor: Bytes,
    pub tiles: bool,
}

/// What the steps have to fit.
pub struct Card<'a> {
    pub capacity: Bytes,
    pub settings: &'a Settings,
    /// The largest request outside a budget, for which nothing is freed if fragments keep it out.
    pub unmanaged: Bytes,
}

/// How the steps would fit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budgeted {
    /// What would be in host memory.
    pub host: Bytes,
    /// The extra time, as a share of the plain step's.
    pub slowdown: f64,
    /// The default allocator might leave too much of the card in fragments.
    pub needs_expandable: bool,
    tiles: bool,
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
    /// `None` unless the steps are sure to fit in one of these `ways`.
    pub fn new(
        ways: &[Way<'_>],
        trace: &Trace,
        Card { capacity, settings, unmanaged }: Card<'_>,
        terms: BudgetTerms,
    ) -> Result<Option<Budgeted>, PlanError> {
        // Reserved memory runs above active memory.
        let room = (capacity - capacity / 9).min(terms.limit.unwrap_or(Bytes::MAX));
        if let Some(way) = ways.iter().find(|way| way.floor <= room) {
            let needs_expandable = !settings.expandable && way.floor + unmanaged > capacity;
            return Ok(
                Budgeted::recomputing(way, room)?.map(|it| Budgeted { needs_expandable, ..it })
            );
        }
        let within = |room| Budgeted::offloading(ways.last()?, trace, room, terms);
        // Weights that leave make holes, which only expandable segments can join.
        let needs_expandable = !settings.expandable && within(room.min(capacity / 3 * 2)).is_none();
        Ok(within(room).map(|it| Budgeted { needs_expandable, ..it }))
    }

    fn recomputing(way: &Way<'_>, room: Bytes) -> Result<Option<Budgeted>, PlanError> {
        let Some(problem) = way.problem else { return Ok(None) };
        let plan = Planner::new(problem, Effort::Quick).within(room, MOST_FORWARDS)?;
        let step = problem.forward_cost() * FORWARDS_IN_A_STEP;
        let slowdown = plan.map(|it| it.outcome.delay.share_of(step));
        Ok(slowdown.map(|slowdown| Budgeted { slowdown, tiles: way.tiles, ..Budgeted::default() }))
    }

    fn offloading(
        way: &Way<'_>,
        trace: &Trace,
        room: Bytes,
        terms: BudgetTerms,
    ) -> Option<Budgeted> {
        let problem = way.problem?;
        let forward = problem.forward_cost();
        let (Lasting { weights, gradients, state, largest }, (working, start)) =
            (Lasting::of(trace), working_set(problem));
        // A copy of the largest weight, its gradient, and the windows for transfers.
        let needed = start.above(weights + state) + working + largest * 2 + room / 4;
        let lasting = weights + gradients + state;
        let host = (needed + lasting).above(room);
        if needed > room || host > terms.host {
            return None;
        }
        // State leaves first, and its transfers are not hidden. Gradients are clipped too.
        let (state, left) = (state.min(host), host.above(state));
        let (gradients, weights) = (gradients.min(left), left.above(gradients));
        let streaming = Link::BUS.nanos(weights * FORWARDS_IN_A_STEP);
        let waits =
            Link::BUS.nanos(state + gradients * 3) + streaming.above(forward * FORWARDS_IN_A_STEP);
        let slowdown = (forward + waits).share_of(forward * FORWARDS_IN_A_STEP);
        Some(Budgeted { host, slowdown, needs_expandable: false, tiles: way.tiles })
    }
}

impl fmt::Display for Budgeted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (percent, host) = (100.0 * self.slowdown, self.host);
        let work = match (self.tiles, host > Bytes::ZERO) {
            (false, false) => "recomputes activations",
            (true, false) => "tiles the loss and recomputes activations",
            (false, true) => "recomputes activations and keeps",
            (true, true) => "tiles the loss, recomputes activations and keeps",
        };
        write!(f, "The budget {work}")?;
        if host > Bytes::ZERO {
            write!(f, " about {host} in host memory, at 25 GB/s")?;
        }
        write!(f, ", which makes a step about {percent:.0}% slower.")?;
        if self.needs_expandable {
            f.write_str(
                "\nThat is sure only with PYTORCH_ALLOC_CONF=expandable_segments:True, which \
                 `lowtide run` sets. Set it for this estimate too.",
            )?;
        }
        Ok(())
    }
}
