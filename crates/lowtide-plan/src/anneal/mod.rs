//! Polishes a schedule by simulated annealing, after FastSA (Imanishi et al.).
//!
//! The objective is the cost plus a price on *all* excess over the limit, not only on the peak,
//! so that every event of a plateau pulls. The price adapts to keep the search near the limit.
//! It stops on a count of moves or steps and draws from a seeded generator, so plans can be
//! reproduced.

mod moves;
mod schedule;
mod skyline;

use lowtide_units::{Bytes, Nanos};

use self::moves::Moves;
use self::schedule::Schedule;
use crate::graph::OpId;
use crate::problem::Problem;
use crate::work::Work;

/// The temperature at the start and at the end, in mean costs of a replay.
const HOT: f64 = 0.7;
const COLD: f64 = 0.01;
/// After each move the price of excess rises by this factor, or falls if there is no excess.
const ADAPT: f64 = 1.003;
/// What a move takes besides its edits.
const MOVE_STEPS: u64 = 50;

/// The ops to run again before each event, and what the planner expects of them.
#[derive(Clone, Debug)]
pub(crate) struct Draft {
    pub replays: Vec<Vec<OpId>>,
    pub peak: Bytes,
    pub cost: Nanos,
}

impl Draft {
    /// `None` if `replays` leave some use without a copy.
    pub fn measure(problem: &Problem, replays: &[Vec<OpId>], work: &Work) -> Option<Draft> {
        Schedule::new(problem, replays, work).map(Draft::of)
    }

    fn of(schedule: Schedule) -> Draft {
        let peak = Bytes(schedule.skyline.peak().max(0) as u64);
        Draft { replays: schedule.stages, peak, cost: schedule.cost }
    }
}

/// The cheapest schedule within `limit` found in `count` moves from `start`, which may exceed it.
pub(crate) fn anneal(
    problem: &Problem,
    limit: Bytes,
    start: &[Vec<OpId>],
    count: u64,
    work: &Work,
) -> Option<Draft> {
    let mut schedule = Schedule::new(problem, start, work)?;
    let mut moves = Moves::new(&schedule);
    let (graph, limit) = (&problem.graph, limit.0.min(i64::MAX as u64 / 4) as i64);
    let bytes: u64 = graph.values().map(|value| graph[value].bytes().0).sum();
    let mean_bytes = (bytes / graph.values().len().max(1) as u64).max(1);
    let replays = moves.list_replays(&schedule).len();
    let mean_cost = match replays {
        0 => problem.forward_cost().0 as f64 / graph.ops().len().max(1) as f64,
        _ => schedule.cost.0 as f64 / replays as f64,
    };
    let mut by_moves = HOT * mean_cost;
    let cooling = (COLD / HOT).powf(1.0 / count.max(1) as f64);
    let fair_price = mean_cost / mean_bytes as f64;
    let mut price = fair_price;
    let mut excess = schedule.skyline.excess(limit, i64::MAX);
    if excess == 0 && count > 0 {
        work.at_most(work.left() / 3, || prune(&mut moves, &mut schedule, limit));
    }
    // Ties go to the lower peak, or a tighter limit could pick a plan with a higher one.
    let merit = |schedule: &Schedule| (schedule.cost, schedule.skyline.peak());
    let mut best = (excess == 0).then(|| merit(&schedule));
    // The way back to the best schedule.
    let mut since_best = Vec::new();

    // The rest of the steps are for the last pruning.
    let (steps, at_first) = (work.left() / 5 * 4, work.left());
    for _ in 0..count {
        let spent = at_first - work.left();
        if spent >= steps || best.is_some_and(|(cost, _)| cost == Nanos::ZERO) {
            break;
        }
        work.spend(MOVE_STEPS);
        // It is cold by the time that either the moves or the steps run out.
        let by_steps = HOT * mean_cost * (COLD / HOT).powf(spent as f64 / steps as f64);
        by_moves *= cooling;
        let temperature = by_steps.min(by_moves);
        price = if excess > 0 { price * ADAPT } else { price / ADAPT }
            .clamp(1e-4 * fair_price, 1e6 * fair_price);
        let allowed =
            schedule.cost.0 as f64 + price * excess as f64 - temperature * moves.random.f64().ln();
        let level =
            if excess > 0 { limit } else { limit - moves.random.u64(..2 * mean_bytes) as i64 };
        let moved = match moves.random.u8(..100) {
            0..25 => exchange(&mut moves, &mut schedule, limit),
            25..60 => moves.cut(&mut schedule, level),
            60..75 => moves.merge(&mut schedule),
            _ => moves.shift(&mut schedule),
        };
        let affordable = ((allowed - schedule.cost.0 as f64) / price).floor() as i64;
        let is_valid = moved.is_some() && affordable >= 0 && schedule.measure();
        let new_excess = is_valid.then(|| schedule.skyline.excess(limit, affordable));
        let Some(new_excess) = new_excess.filter(|&new| new <= affordable) else {
            schedule.roll_back();
            continue;
        };
        excess = new_excess;
        moves.accept(&schedule);
        since_best.extend_from_slice(&schedule.edits);
        schedule.commit();
        if excess == 0 && best.is_none_or(|best| merit(&schedule) <= best) {
            best = Some(merit(&schedule));
            since_best.clear();
        }
    }

    best?;
    since_best.into_iter().rev().for_each(|(op, event, present)| schedule.set(op, event, !present));
    schedule.measure();
    schedule.commit();
    prune(&mut moves, &mut schedule, limit);
    Some(Draft::of(schedule))
}

/// Keeps one more value, and makes up for it with a few cuts where the limit is then passed.
fn exchange(moves: &mut Moves, schedule: &mut Schedule, limit: i64) -> Option<()> {
    moves.merge(schedule)?;
    for _ in 0..moves.random.u8(1..4) {
        schedule.measure().then_some(())?;
        if schedule.skyline.peak() > limit {
            moves.cut(schedule, limit)?;
        }
    }
    Some(())
}

/// Removes every replay that the limit does not call for, the dearest first.
fn prune(moves: &mut Moves, schedule: &mut Schedule, limit: i64) {
    let mut replays = moves.list_replays(schedule).to_vec();
    replays.sort_by_key(|&(op, _)| std::cmp::Reverse(schedule.graph[op].cost));
    let work = schedule.work;
    for (op, event) in replays.into_iter().take_while(|_| !work.is_spent()) {
        moves.remove(schedule, op, event);
        if schedule.measure() && schedule.skyline.peak() <= limit {
            schedule.commit();
        } else {
            schedule.roll_back();
        }
    }
}
