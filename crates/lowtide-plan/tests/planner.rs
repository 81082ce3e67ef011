//! Generated problems go through the planner, which has the checker judge each plan.

use lowtide_plan::sequence::{self, SequenceOp};
use lowtide_plan::*;
use lowtide_units::{Bytes, Nanos};
use proptest::prelude::*;

/// A forward with skips, in-place ops and second results, and a backward that needs some of them.
fn training_step(seed: u64, length: usize) -> Problem {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut problem = Problem::default();
    let (mut held, mut saved) = (Vec::<ValueId>::new(), Vec::new());
    let mut next = Event::default();
    let bytes = |graph: &Graph, values: &[ValueId]| -> Bytes {
        values.iter().map(|&it| graph[it].bytes()).sum()
    };
    for _ in 0..length {
        let graph = &mut problem.graph;
        let inputs = random.choose_multiple(held.iter().copied(), 1 + held.len() % 2);
        let overwritten =
            inputs.first().copied().filter(|it| random.u8(..5) == 0 && !saved.contains(it));
        let size = overwritten.map_or_else(|| random.u64(1..100), |it| graph[it].bytes().0);
        let sizes = [size, random.u64(1..20)];
        let makes: Vec<_> = sizes[..random.usize(1..=2)]
            .iter()
            .map(|&it| graph.add_value(Bytes(it), Residence::Absent))
            .collect();
        let fresh = &makes[usize::from(overwritten.is_some())..];
        let growth = Bytes(random.u64(..30)) + bytes(graph, fresh);
        graph.add_op(NewOp {
            inputs: inputs
                .iter()
                .map(|&value| Input { value, overwritten: Some(value) == overwritten })
                .collect(),
            outputs: makes.iter().copied().map(Some).collect(),
            cost: Nanos(random.u64(1..50)),
            growth,
        });
        let idle = bytes(graph, &held);
        problem.events.push(Event { idle, busy: idle + growth, makes: makes.clone(), ..next });
        saved.extend(makes.iter().filter(|_| random.bool()));
        held.retain(|&it| Some(it) != overwritten);
        held.extend(makes);
        let released = (3..held.len()).map(|_| held.remove(random.usize(..2))).collect();
        next = Event { released, lost: overwritten.into_iter().collect(), ..Event::default() };
    }
    next.released.append(&mut held);
    for (idle, &value) in (0..).map(Bytes).zip(saved.iter().rev()) {
        let busy = idle + bytes(&problem.graph, &[value]) + Bytes(random.u64(..60));
        problem.events.push(Event { may_replay: true, idle, needs: vec![value], busy, ..next });
        next = Event { released: vec![value], ..Event::default() };
    }
    problem
}

/// Offers each value that forward releases one of `forms`, in turn.
fn with_forms(mut problem: Problem, forms: &[Option<Form>], cost: Nanos) -> Problem {
    let events = problem.events.iter().enumerate().take(problem.graph.ops().len() + 1);
    let released = events.flat_map(|(now, event)| event.released.iter().map(move |&it| (it, now)));
    for ((value, event), form) in released.zip(forms.iter().cycle()) {
        let (bytes, store_cost, load_cost) = (problem.graph[value].bytes() / 4, cost, cost);
        let storable = |form| Storable { value, form, event, bytes, store_cost, load_cost };
        problem.storables.extend(form.map(storable));
    }
    problem
}

fn within(problem: &Problem, limit: Bytes, effort: Effort) -> Option<Solution> {
    Planner::new(problem, effort).within(limit, 64).unwrap()
}

fn plain_peak(problem: &Problem) -> Bytes {
    within(problem, Bytes::MAX, Effort::Quick).unwrap().limit
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(30))]

    #[test]
    fn the_checker_agrees_with_the_planner_and_effort_never_hurts(seed: u64, length in 10..70_usize) {
        let problem = training_step(seed, length);
        let plain = plain_peak(&problem);
        let floor = Planner::floor(&[&problem], 16).unwrap().unwrap();
        // It has a margin of one part in 200.
        prop_assert!((problem.lower_bound()..=plain + plain / 200).contains(&floor));
        prop_assert!(within(&problem, problem.lower_bound() - Bytes(1), Effort::Quick).is_none());
        for limit in [floor, (floor + plain) / 2, plain] {
            let [quick, normal] = [Effort::Quick, Effort::Normal].map(|effort| {
                let solution = within(&problem, limit, effort).unwrap();
                assert_eq!(check(&problem, &solution.plan), Ok(solution.outcome));
                assert!(solution.outcome.peak == solution.limit && solution.limit <= limit);
                solution.outcome.delay
            });
            prop_assert!(normal <= quick && (limit < plain || quick == Nanos::ZERO));
        }
    }

    #[test]
    fn any_mix_of_forms_and_losses_passes_the_checker(
        seed: u64,
        length in 5..50_usize,
        forms in prop::collection::vec(
            prop::sample::select(&[None, Some(Form::Bits), Some(Form::Fp8), Some(Form::Host)][..]),
            1..6,
        ),
        lost_every in 3..30_usize,
        share in 0..=4_u64,
    ) {
        let mut problem = with_forms(training_step(seed, length), &forms, Nanos(2));
        for event in problem.events.iter_mut().step_by(lost_every) {
            event.lost.append(&mut event.released);
        }
        let floor = Planner::floor(&[&problem], 64).unwrap().unwrap();
        let limit = floor + plain_peak(&problem).above(floor) * share / 4;
        let solution = within(&problem, limit, Effort::Normal);
        prop_assert!(solution.is_none_or(|it| it.outcome.peak <= limit));
    }
}

#[test]
fn plans_are_deterministic() {
    let problem = training_step(1, 150);
    let plan = || within(&problem, problem.lower_bound() * 2, Effort::Normal).unwrap().plan;
    assert_eq!(plan(), plan());
}

#[test]
fn a_tighter_limit_gives_no_higher_peak() {
    for seed in 0..8 {
        let problem = training_step(seed, 120);
        let plain = plain_peak(&problem);
        let peak = |share| Some(within(&problem, plain * share / 20, Effort::Normal)?.outcome.peak);
        let peaks: Vec<_> = (4..=20_u64).filter_map(peak).collect();
        assert!(peaks.len() > 10 && peaks.is_sorted(), "seed {seed}: {peaks:?}");
    }
}

#[test]
fn plans_of_equal_cost_do_not_trade_places_as_the_limit_falls() {
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let op = |index: usize| SequenceOp {
            cost: random.u64(1..3),
            bytes: random.u64(1..20),
            inputs: if index == 0 { Vec::new() } else { vec![index - 1, random.usize(..index)] },
        };
        let problem = sequence::problem(&(0..12).map(op).collect::<Vec<_>>()).unwrap();
        let plain = plain_peak(&problem);
        let peak = |limit| Some(within(&problem, Bytes(limit), Effort::Normal)?.outcome.peak);
        let peaks: Vec<_> = (problem.lower_bound().0..=plain.0).filter_map(peak).collect();
        assert!(peaks.last() == Some(&plain) && peaks.is_sorted(), "seed {seed}: {peaks:?}");
    }
}

#[test]
fn the_frontier_trades_peak_for_time() {
    let found = Planner::new(&training_step(2, 120), Effort::Quick).frontier(3, 8).unwrap();
    let outcomes: Vec<_> = found.iter().map(|solution| solution.outcome).collect();
    assert!(outcomes.len() > 5 && outcomes[0].delay == Nanos::ZERO);
    assert!(outcomes.is_sorted_by(|high, low| high.peak > low.peak && high.delay <= low.delay));
}

#[test]
fn a_form_is_used_only_where_it_is_faster() {
    let stores = |solution: &Solution| {
        let mut actions = solution.plan.stages().iter().flat_map(|stage| &stage.after);
        actions.any(|action| matches!(action, Action::Store(..)))
    };
    for seed in 0..20 {
        let problem = training_step(seed, 100);
        let limit = plain_peak(&problem) / 2;
        let recomputing = within(&problem, limit, Effort::Quick).unwrap().outcome.delay;
        let offering = |form, cost| {
            within(&with_forms(problem.clone(), &[Some(form)], cost), limit, Effort::Quick).unwrap()
        };
        assert!(!stores(&offering(Form::Fp8, recomputing)));
        for form in [Form::Fp8, Form::Bits] {
            let solution = offering(form, Nanos(1));
            assert!(stores(&solution) && solution.outcome.delay < recomputing / 2, "seed {seed}");
        }
    }
}
