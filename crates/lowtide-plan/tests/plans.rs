//! Generated problems go through the planner and then the checker.

use lowtide_plan::*;

/// A forward with skips, in-place ops and second results, and a backward that needs some of them.
fn training_step(seed: u64, length: usize) -> Problem {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut problem = Problem::default();
    let (mut held, mut saved) = (Vec::<ValueId>::new(), Vec::new());
    let mut next = Step::default();
    let bytes =
        |graph: &Graph, values: &[ValueId]| values.iter().map(|&it| graph[it].bytes()).sum::<u64>();
    for _ in 0..length {
        let graph = &mut problem.graph;
        let inputs = random.choose_multiple(held.iter().copied(), 1 + held.len() % 2);
        let overwritten =
            inputs.first().copied().filter(|it| random.u8(..5) == 0 && !saved.contains(it));
        let size = overwritten.map_or_else(|| random.u64(1..100), |it| graph[it].bytes());
        let sizes = [size, random.u64(1..20)];
        let makes: Vec<_> = sizes[..random.usize(1..=2)]
            .iter()
            .map(|&it| graph.add_value(it, Residence::Absent))
            .collect();
        let growth = random.u64(..30) + bytes(graph, &makes[usize::from(overwritten.is_some())..]);
        graph.add_op(NewOp {
            inputs: inputs
                .iter()
                .map(|&value| Input { value, overwritten: Some(value) == overwritten })
                .collect(),
            outputs: makes.iter().copied().map(Some).collect(),
            cost: random.u64(1..50),
            growth,
        });
        let idle = bytes(graph, &held);
        problem.steps.push(Step { idle, busy: idle + growth, makes: makes.clone(), ..next });
        saved.extend(makes.iter().filter(|_| random.bool()));
        held.retain(|&it| Some(it) != overwritten);
        held.extend(makes);
        let offers = (3..held.len()).map(|_| held.remove(random.usize(..2))).collect();
        next = Step { offers, losses: overwritten.into_iter().collect(), ..Step::default() };
    }
    next.offers.append(&mut held);
    for (gradients, &value) in (0..).zip(saved.iter().rev()) {
        let busy = gradients + bytes(&problem.graph, &[value]) + random.u64(..60);
        problem.steps.push(Step {
            may_replay: true,
            idle: gradients,
            needs: vec![value],
            busy,
            ..next
        });
        next = Step { offers: vec![value], ..Step::default() };
    }
    problem
}

fn keeping_everything(problem: &Problem) -> Plan {
    Plan::from_replays(problem, vec![Vec::new(); problem.steps.len()])
}

#[test]
fn plans_pass_the_checker_and_effort_never_hurts() {
    for seed in 0..60 {
        let problem = training_step(seed, 10 + seed as usize);
        let plain = check(&problem, &keeping_everything(&problem)).unwrap().peak;
        let floor = lowest(&problem, 16, Effort::Quick).unwrap().outcome.peak;
        assert!((problem.lower_bound()..=plain).contains(&floor));
        assert!(solve(&problem, problem.lower_bound() - 1, 64, Effort::Quick).is_none());
        for limit in [floor, (floor + plain) / 2, plain] {
            let costs = [Effort::Quick, Effort::Normal].map(|effort| {
                let solution = solve(&problem, limit, 64, effort).unwrap();
                assert_eq!(check(&problem, &solution.plan), Ok(solution.outcome));
                assert!(solution.outcome.peak <= limit);
                solution.outcome.cost
            });
            assert!(costs[1] <= costs[0] && (limit < plain || costs[0] == 0), "seed {seed}");
        }
    }
}

#[test]
fn plans_are_deterministic() {
    let problem = training_step(1, 150);
    let plan = || solve(&problem, 2 * problem.lower_bound(), 64, Effort::Normal).unwrap().plan;
    assert_eq!(plan(), plan());
}

#[test]
fn a_tighter_limit_gives_no_higher_peak() {
    for seed in 0..8 {
        let problem = training_step(seed, 120);
        let plain = check(&problem, &keeping_everything(&problem)).unwrap().peak;
        let peak = |share: u64| {
            Some(solve(&problem, plain * share / 20, 64, Effort::Normal)?.outcome.peak)
        };
        let peaks: Vec<_> = (4..=20).filter_map(peak).collect();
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
        let problem = Problem::from_sequence(&(0..12).map(op).collect::<Vec<_>>()).unwrap();
        let plain = check(&problem, &keeping_everything(&problem)).unwrap().peak;
        let peak = |limit| Some(solve(&problem, limit, 64, Effort::Normal)?.outcome.peak);
        let peaks: Vec<_> = (problem.lower_bound()..=plain).filter_map(peak).collect();
        assert!(peaks.last() == Some(&plain) && peaks.is_sorted(), "seed {seed}: {peaks:?}");
    }
}

#[test]
fn the_frontier_trades_peak_for_cost() {
    let outcomes = frontier(&training_step(2, 120), 3, 8, Effort::Quick);
    assert!(outcomes.len() > 5 && outcomes[0].cost == 0);
    assert!(outcomes.is_sorted_by(|high, low| high.peak > low.peak && high.cost <= low.cost));
}

#[test]
fn the_checker_names_each_violation() {
    let op = |inputs: &[usize]| SequenceOp { cost: 1, bytes: 10, inputs: inputs.to_vec() };
    let mut problem = Problem::from_sequence(&[op(&[]), op(&[0]), op(&[1]), op(&[0, 2])]).unwrap();
    let (ops, values): (Vec<_>, Vec<_>) =
        (problem.graph.ops().collect(), problem.graph.values().collect());
    let verdict = |problem: &Problem, step: usize, replays: &[OpId]| {
        let mut stages = vec![Vec::new(); 4];
        stages[step] = replays.to_vec();
        check(problem, &Plan::from_replays(problem, stages))
    };
    assert_eq!(verdict(&problem, 3, &ops[..1]), Ok(Outcome { peak: 30, cost: 1 }));
    assert_eq!(
        verdict(&problem, 1, &ops[1..2]),
        Err(Violation::OutOfOrder { step: 1, op: ops[1] })
    );
    assert_eq!(
        verdict(&problem, 3, &[ops[0], ops[0]]),
        Err(Violation::OutOfOrder { step: 3, op: ops[0] })
    );

    problem.steps[2].offers.retain(|&value| value != values[0]);
    problem.steps[2].losses.push(values[0]);
    assert_eq!(verdict(&problem, 3, &[]), Err(Violation::NeedAbsent { step: 3, value: values[0] }));
    let absent = Violation::InputAbsent { step: 3, op: ops[1], value: values[0] };
    assert_eq!(verdict(&problem, 3, &ops[1..2]), Err(absent));
    problem.steps[3].may_replay = false;
    assert_eq!(verdict(&problem, 3, &ops[..1]), Err(Violation::ReplayForbidden { step: 3 }));
}

#[test]
fn rounding_is_chosen_only_where_it_is_cheaper_and_what_it_leaves_passes_the_checker() {
    for seed in 0..20 {
        let problem = training_step(seed, 100);
        let options = |cost: u64| -> Vec<_> {
            let forward = problem.steps.iter().enumerate().take(101);
            let offers =
                forward.flat_map(|(now, step)| step.offers.iter().map(move |&it| (it, now)));
            let bytes = |value: ValueId| problem.graph[value].bytes() / 4;
            offers
                .map(|(value, step)| Roundable { value, step, bytes: bytes(value), cost })
                .collect()
        };
        let limit = check(&problem, &keeping_everything(&problem)).unwrap().peak / 2;
        let exact = solve(&problem, limit, 64, Effort::Quick).unwrap().outcome.cost;
        assert!(solve_rounding(&problem, &options(exact), limit, exact, Effort::Quick).is_none());

        let found = solve_rounding(&problem, &options(1), limit, exact, Effort::Quick).unwrap();
        let chosen: Vec<_> =
            options(1).into_iter().filter(|it| found.plan.rounds(it.value)).collect();
        let (rest, cost) = after_rounding(&problem, &chosen);
        let outcome = check(&rest, &found.plan).unwrap();
        assert!(outcome.peak <= limit && outcome.cost + cost == found.outcome.cost);
        assert!(found.outcome.cost < exact / 2, "seed {seed}");
    }
}
