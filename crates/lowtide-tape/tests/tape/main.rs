//! The tape against a toy backend.

mod rounding;
mod toy;

use std::rc::Rc;

use lowtide_tape::{Ending, Error, Report};
use lowtide_text::Limit;
use toy::{Driver, Mix, Outcome, Tensor, allocate};

/// A seeded program of ops, in-place writes and saves. Without a driver it runs plainly, and
/// returns what backward would find.
fn random_step(seed: u64, mut driver: Option<&mut Driver>) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(seed);
    let heap = driver.as_ref().map_or_else(Rc::default, |driver| driver.heap.clone());
    let mut slots: Vec<Tensor> =
        (0..4).map(|i| allocate(&heap, 100_000 * (i % 2) + 8, i)).collect();
    let mut saved = Vec::new();
    for line in 0..random.u32(5..120) {
        let (first, second) = (slots[random.usize(..4)].clone(), slots[random.usize(..4)].clone());
        let inputs = &[&first, &second][..if Rc::ptr_eq(&first, &second) { 1 } else { 2 }];
        let bytes = (random.u8(..4) > 0).then(|| random.u64(1..2000));
        let (mix, replayable) = (Mix { salt: random.u64(..), bytes }, random.u8(..10) > 0);
        let result = match &mut driver {
            Some(driver) => driver.op(line, mix, inputs, replayable),
            None => mix.apply(&heap, inputs),
        };
        slots.extend(result);
        if slots.len() > 4 {
            slots.swap_remove(random.usize(..4));
        }
        match (&mut driver, random.bool()) {
            (Some(driver), true) => driver.save(&first),
            (None, true) => saved.push(first),
            (_, false) => {}
        }
    }
    slots.truncate(random.usize(..3));
    match driver {
        Some(driver) => driver.backward().unwrap(),
        None => saved.iter().rev().map(|tensor| *tensor.content.borrow()).collect(),
    }
}

#[test]
fn random_programs_unpack_what_a_plain_step_would_and_leave_nothing() {
    let mut recomputed = 0;
    for seed in 0..1500 {
        let mut driver = Driver::new(Limit::Min, seed % 2 == 0);
        driver.tape.set_force_replay(seed % 3 == 0);
        for _ in 0..2 {
            driver.enter();
            assert_eq!(
                random_step(seed, Some(&mut driver)),
                random_step(seed, None),
                "seed {seed}"
            );
            recomputed += driver.exit(Ending::Normal).unwrap().summary.recomputed_ops;
            assert_eq!((driver.tape.record_count(), driver.heap.now.get()), (0, 0), "seed {seed}");
        }
    }
    assert!(recomputed > 20_000, "{recomputed}");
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
        assert_eq!(driver.heap.peak.get(), 8 + summary.peak);
        assert!(summary.peak <= 2000 && summary.recomputed_ops < 2 * 150, "{summary:?}");
        assert_eq!((summary.planned, summary.plain_peak), (planned, 15_000));
    }
}

#[test]
fn an_impossible_limit_names_a_floor_that_works() {
    let Err(Error::Budget(failure)) = chain(&mut Driver::new(Limit::Bytes(150), false), 200, None)
    else {
        panic!("two values are live at once");
    };
    assert!((200..=800).contains(&failure.floor.bytes), "{failure}");
    let summary = chain(&mut Driver::new(Limit::Bytes(failure.floor.bytes), false), 200, None)
        .unwrap()
        .summary;
    assert_eq!(summary.overshoot(), 0);
}

#[test]
fn a_mismatch_is_raised_by_the_end_of_backward_and_only_once() {
    for asynchronous in [false, true] {
        let mut driver = Driver::new(Limit::Min, asynchronous);
        driver.tape.set_force_replay(true);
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
        driver.tape.set_force_replay(true);
        chain(&mut driver, 100_000, None).unwrap().summary
    };
    let summary =
        std::thread::Builder::new().stack_size(256 << 10).spawn(run).unwrap().join().unwrap();
    assert!(summary.recomputed_ops < 500_000 && summary.peak < 200 * 100, "{summary:?}");
}
