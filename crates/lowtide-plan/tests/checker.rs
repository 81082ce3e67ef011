//! Plans that are written by hand, and what the checker makes of them.

use lowtide_plan::Action::{Free, Load, Run, Store};
use lowtide_plan::Form::{Bits, Fp8, Host, Tensor};
use lowtide_plan::sequence::{self, SequenceOp};
use lowtide_plan::*;
use lowtide_units::{Bytes, Nanos};

/// Four ops that each take 10 ns and 10 bytes, of which the last reads the first again. That one
/// has every form, at 2 bytes and 3 ns.
fn chain() -> (Problem, Vec<OpId>, Vec<ValueId>) {
    let op = |inputs: &[usize]| SequenceOp { cost: 10, bytes: 10, inputs: inputs.to_vec() };
    let mut problem = sequence::problem(&[op(&[]), op(&[0]), op(&[1]), op(&[0])]).unwrap();
    let (ops, values): (Vec<_>, Vec<_>) =
        (problem.graph.ops().collect(), problem.graph.values().collect());
    problem.storables = [Bits, Fp8, Host].map(|form| storable(values[0], form, 2, 3)).into();
    (problem, ops, values)
}

fn storable(value: ValueId, form: Form, bytes: u64, cost: u64) -> Storable {
    let (store_cost, load_cost) = (Nanos(cost), Nanos(cost));
    Storable { value, form, event: 2, bytes: Bytes(bytes), store_cost, load_cost }
}

/// The device's peak, the host's and the delay, with `actions` before each event.
fn verdict(problem: &Problem, actions: [&[Action]; 4]) -> Result<[u64; 3], Violation> {
    let stages = actions.map(|before| Stage { before: before.into(), after: Vec::new() });
    let outcome = check(problem, &Plan::new(problem, stages.into()))?;
    assert_eq!(outcome.elapsed, Nanos(40) + outcome.delay);
    Ok([outcome.peak.0, outcome.host_peak.0, outcome.delay.0])
}

#[test]
fn each_way_of_holding_a_value_has_its_own_peaks_and_delay() {
    let (problem, ops, values) = chain();
    let free = |index: usize| Free(values[index], Tensor);
    let stored = |form| {
        let back = [free(1), free(2), Load(values[0], form), Free(values[0], form)];
        verdict(&problem, [&[], &[], &[Store(values[0], form), free(0)], &back])
    };
    assert_eq!(verdict(&problem, [&[], &[], &[], &[free(1), free(2)]]), Ok([30, 0, 0]));
    let recomputed = [free(1), free(2), Run(ops[0])];
    assert_eq!(verdict(&problem, [&[], &[], &[free(0)], &recomputed]), Ok([20, 0, 10]));
    assert_eq!(stored(Bits), Ok([22, 0, 6]));
    assert_eq!(stored(Fp8), Ok([22, 0, 6]));
    assert_eq!(stored(Host), Ok([20, 2, 6]));
}

#[test]
fn a_weight_can_leave_the_device_while_the_kernels_go_on() {
    let mut problem = Problem::default();
    let weight = problem.graph.add_value(Bytes(100), Residence::Absent);
    let event = |busy| Event { busy: Bytes(busy), duration: Nanos(10), ..Event::default() };
    let reading = Event { needs: vec![weight], ..event(110) };
    problem.events = vec![event(110), event(160), event(120), reading];
    let (store, free, load) = (Store(weight, Host), Free(weight, Tensor), Load(weight, Host));
    for (cost, delay) in [(10, 0), (14, 8)] {
        problem.storables = vec![storable(weight, Host, 100, cost)];
        assert_eq!(verdict(&problem, [&[store], &[free], &[load], &[]]), Ok([120, 100, delay]));
    }
    let absent = Err(Violation::Absent { event: 3, value: weight, form: Tensor });
    assert_eq!(verdict(&problem, [&[store], &[free], &[], &[]]), absent);
    // The next iteration would miss it.
    problem.events[3].needs.clear();
    assert_eq!(verdict(&problem, [&[store], &[free], &[], &[]]), absent);
}

#[test]
fn the_checker_names_each_violation() {
    let (mut problem, ops, values) = chain();
    let (first, second) = (values[0], values[1]);
    let last = |problem: &Problem, actions: &[Action]| {
        verdict(problem, [&[], &[], &[Store(first, Fp8), Free(first, Tensor)], actions])
            .unwrap_err()
    };
    let absent = |form| Violation::Absent { event: 3, value: first, form };
    assert_eq!(last(&problem, &[]), absent(Tensor));
    assert_eq!(last(&problem, &[Load(first, Bits)]), absent(Bits));
    // What is not exact serves no replay.
    assert_eq!(last(&problem, &[Load(first, Fp8), Run(ops[1])]), absent(Tensor));
    assert_eq!(last(&problem, &[Run(ops[3])]), Violation::OutOfOrder { event: 3, op: ops[3] });
    assert_eq!(last(&problem, &[Run(ops[0]); 2]), Violation::OutOfOrder { event: 3, op: ops[0] });
    let refusal = Violation::NotStorable { event: 3, value: second, form: Bits };
    assert_eq!(last(&problem, &[Store(second, Bits)]), refusal);
    problem.events[3].released.clear();
    assert_eq!(
        last(&problem, &[Free(second, Tensor)]),
        Violation::Held { event: 3, value: second }
    );
    problem.events[3].may_replay = false;
    assert_eq!(last(&problem, &[Run(ops[0])]), Violation::ReplayForbidden { event: 3 });
}
