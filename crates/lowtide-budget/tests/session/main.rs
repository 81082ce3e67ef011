//! A session against a toy backend.

mod lossy;
mod toy;

use std::rc::Rc;
use std::sync::Arc;

use lowtide_budget::blocks::Ending;
use lowtide_budget::{Error, Report, scopes};
use lowtide_text::Limit;
use lowtide_units::Bytes;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use toy::{Driver, Mix, Outcome, Tensor, allocate};

/// One op of a program over four variables, which may write in place and save its first input.
#[derive(Clone, Debug)]
struct Line {
    inputs: [usize; 2],
    mix: Mix,
    is_replayable: bool,
    target: usize,
    saves: bool,
    /// A checkpoint region opens before it, or closes if one is open.
    toggles_region: bool,
}

fn programs() -> impl Strategy<Value = Vec<Line>> {
    let bytes = prop::option::weighted(0.75, prop_oneof![1..2000_u64, 70_000..90_000_u64]);
    let flags = [0.9, 0.5, 0.05].map(prop::bool::weighted);
    let line = ([0..4_usize, 0..4], any::<u64>(), bytes, 0..5_usize, flags).prop_map(
        |(inputs, salt, bytes, target, [is_replayable, saves, toggles_region])| Line {
            inputs,
            mix: Mix { salt, bytes },
            is_replayable,
            target,
            saves,
            toggles_region,
        },
    );
    prop::collection::vec(line, 1..120)
}

/// Without a driver it runs plainly. Returns what backward finds, with `held` variables still live.
fn run(program: &[Line], held: usize, mut driver: Option<&mut Driver>) -> Vec<u64> {
    let heap = driver.as_ref().map_or_else(Arc::default, |driver| driver.heap.clone());
    let mut slots: Vec<Tensor> =
        (0..4).map(|i| allocate(&heap, 100_000 * (i % 2) + 8, i)).collect();
    let (mut saved, mut in_region) = (Vec::new(), false);
    for (number, line) in (0..).zip(program) {
        let [first, second] = line.inputs.map(|index| slots[index].clone());
        let inputs = &[&first, &second][..if Rc::ptr_eq(&first, &second) { 1 } else { 2 }];
        if let Some(driver) = driver.as_mut().filter(|_| line.toggles_region) {
            in_region = !in_region;
            let toggle = if in_region { scopes::begin_region } else { scopes::end_region };
            toggle(&mut driver.session).unwrap();
        }
        let result = match &mut driver {
            Some(driver) => driver.op(number, line.mix, inputs, line.is_replayable),
            None => line.mix.apply(&heap, inputs),
        };
        if let (Some(result), Some(slot)) = (result, slots.get_mut(line.target)) {
            *slot = result;
        }
        match &mut driver {
            Some(driver) if line.saves => driver.save(&first),
            _ => saved.extend(line.saves.then_some(first)),
        }
    }
    slots.truncate(held);
    let Some(driver) = driver else {
        return saved.iter().rev().map(|tensor| *tensor.content.borrow()).collect();
    };
    scopes::end_region(&mut driver.session).unwrap();
    driver.backward().unwrap()
}

#[test]
fn random_programs_unpack_what_a_plain_step_would_and_leave_nothing() {
    let config = ProptestConfig::with_cases(1500);
    let (recomputed, planned) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    let cases = (programs(), 0..3_usize, any::<bool>(), prop::bool::weighted(0.3));
    let outcome =
        TestRunner::new(config).run(&cases, |(program, held, asynchronous, is_forced)| {
            let mut driver = Driver::new(Limit::Min, asynchronous);
            driver.session.set_force_replay(is_forced);
            driver.makes_mask = |line| line % 3 == 0;
            for _ in 0..2 {
                driver.enter();
                prop_assert_eq!(run(&program, held, Some(&mut driver)), run(&program, held, None));
                let report = driver.exit(Ending::Normal).unwrap();
                prop_assert!(driver.is_clean() && report.floor().is_ok());
                recomputed.set(recomputed.get() + report.summary.recomputed_ops);
                planned.set(planned.get() + u32::from(report.summary.planned));
            }
            Ok(())
        });
    outcome.unwrap();
    assert!(recomputed.get() > 20_000 && planned.get() > 300, "{recomputed:?} {planned:?}");
}

/// A chain of saved 100-byte values. `tamper` is the link to change behind the tape's back.
fn chain(driver: &mut Driver, length: u32, tamper: Option<u32>) -> Outcome<Report> {
    let mut value = allocate(&driver.heap, 8, 1);
    driver.enter();
    for link in 0..length {
        let mix = Mix { salt: link.into(), bytes: Some(100) };
        value = driver.op(link.min(50), mix, &[&value], true).unwrap();
        if tamper == Some(link) {
            value.content.replace(0);
        }
        driver.save(&value);
    }
    drop(value);
    let contents = driver.backward();
    let report = driver.exit(if contents.is_ok() { Ending::Normal } else { Ending::Raised });
    contents.and(report)
}

#[test]
fn the_limit_holds_and_the_second_step_is_planned() {
    let mut driver = Driver::new(Limit::Bytes(2000), false);
    for planned in [false, true] {
        let summary = chain(&mut driver, 150, None).unwrap().summary;
        assert_eq!(driver.heap.peak(), 8 + summary.peak.0);
        assert!(summary.peak.0 <= 2000 && summary.recomputed_ops < 2 * 150, "{summary:?}");
        assert_eq!((summary.planned, summary.plain_peak.0), (planned, 15_000));
    }
}

#[test]
fn a_plan_stops_sparing_ops_that_were_slow_only_at_first() {
    let mut driver = Driver::new(Limit::Bytes(2400), false);
    let root = allocate(&driver.heap, 0, 1);
    // Small results, which are slow at first, take turns with large ones, which always are.
    let first: fn(u32) -> u64 = |line| [1 << 32, 1 << 28][line as usize % 2];
    let later: fn(u32) -> u64 = |line| [0, 1 << 28][line as usize % 2];
    let recomputed = [first, later, later].map(|delay| {
        driver.delay = delay;
        driver.enter();
        for line in 0..20 {
            let mix = Mix { salt: 0, bytes: Some([100, 200][line as usize % 2]) };
            let value = driver.op(line, mix, &[&root], true).unwrap();
            driver.save(&value);
        }
        driver.backward().unwrap();
        driver.exit(Ending::Normal).unwrap().summary.recomputed_ops
    });
    assert!(recomputed[1] <= 4 && recomputed[2] >= 6, "{recomputed:?}");
}

#[test]
fn a_trace_that_would_outweigh_the_tensors_is_given_up() {
    let mut driver = Driver::new(Limit::Bytes(1_000_000), false);
    driver.is_host = true;
    for _ in 0..2 {
        let summary = chain(&mut driver, 45_000, None).unwrap().summary;
        assert!(summary.peak.0 <= 1_000_000 && summary.recomputed_ops < 45_000, "{summary:?}");
        assert_eq!((summary.planned, summary.plain_peak.0), (false, 4_500_000));
    }
}

#[test]
fn an_impossible_limit_names_a_floor_that_works() {
    let Err(Error::Budget(failure)) = chain(&mut Driver::new(Limit::Bytes(150), false), 200, None)
    else {
        panic!("two values are live at once");
    };
    assert!((200..=800).contains(&failure.floor.bytes.0), "{failure:?}");
    let summary = chain(&mut Driver::new(Limit::Bytes(failure.floor.bytes.0), false), 200, None)
        .unwrap()
        .summary;
    assert_eq!(summary.overshoot(), Bytes::ZERO);
}

#[test]
fn a_mismatch_is_raised_by_the_end_of_backward_and_only_once() {
    for asynchronous in [false, true] {
        let mut driver = Driver::new(Limit::Min, asynchronous);
        driver.session.set_force_replay(true);
        let Err(Error::Replay(failure)) = chain(&mut driver, 20, Some(7)) else {
            panic!("the changed value was dropped");
        };
        assert_eq!(failure.site.line, "line 7");
        assert!(chain(&mut driver, 20, Some(7)).unwrap().summary.recomputed_ops > 0);
    }
}

#[test]
fn a_long_chain_needs_no_deep_stack_and_linear_work() {
    let run = || {
        let mut driver = Driver::new(Limit::Min, false);
        driver.session.set_force_replay(true);
        chain(&mut driver, 100_000, None).unwrap().summary
    };
    let summary =
        std::thread::Builder::new().stack_size(256 << 10).spawn(run).unwrap().join().unwrap();
    assert!(summary.recomputed_ops < 500_000 && summary.peak.0 < 200 * 100, "{summary:?}");
}
