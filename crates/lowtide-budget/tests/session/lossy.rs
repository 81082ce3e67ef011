//! Lossy budgets. The toy's checksums are exact, so a replay that read quantized bytes would fail.

use lowtide_budget::blocks::Ending;
use lowtide_budget::{Budget, Report};
use lowtide_text::{Limit, LimitKind};
use lowtide_units::Bytes;

use crate::toy::{Driver, Mix, Tensor, allocate, quantize};

const SIZE: u64 = 100_000;

fn lossy(limit: Limit, asynchronous: bool) -> Driver {
    Driver::with(
        Budget::new(
            limit,
            LimitKind::Extra,
            lowtide_budget::Precision { is_lossy: true, is_inexact: false },
        ),
        asynchronous,
    )
}

/// A seeded chain with skips and in-place ops. Returns the report and how many saved values came
/// back quantized, having checked that the others came back exact.
fn step(driver: &mut Driver, seed: u64, length: u32) -> (Report, u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut live: Vec<Tensor> = vec![allocate(&driver.heap, 8, 1)];
    let mut exact = Vec::new();
    driver.enter();
    for line in 0..length {
        let inputs: Vec<_> = live.iter().rev().take(random.usize(1..=2)).collect();
        let mix = Mix { salt: random.u64(..), bytes: Some(SIZE) };
        let result = driver.op(line, mix, &inputs, true).unwrap();
        if random.u8(..5) == 0 {
            driver.op(line, Mix { bytes: None, ..mix }, &[&result], true);
        }
        live.push(result);
        for tensor in live.iter().rev().take(random.usize(..=2)) {
            driver.save(tensor);
            exact.push(*tensor.content.borrow());
        }
        live.drain(..live.len().saturating_sub(2));
    }
    drop(live);
    let found = driver.backward().unwrap();
    let pairs = || found.iter().zip(exact.iter().rev());
    assert!(
        pairs().all(|(&found, &exact)| found == exact || found == quantize(exact)),
        "seed {seed}"
    );
    let report = driver.exit(Ending::Normal).unwrap();
    assert!(driver.is_clean(), "seed {seed}");
    (report, pairs().filter(|(found, exact)| found != exact).count() as u64)
}

#[test]
fn quantizing_holds_the_limit_is_reported_and_saves_replays() {
    let (mut lossy_ops, mut exact_ops) = (0, 0);
    for seed in (0..60).step_by(5) {
        let limit = Limit::Bytes(SIZE * (10 + seed / 2));
        let (mut lossy, mut exact) = (lossy(limit, false), Driver::new(limit, false));
        for is_planned in [false, true, true] {
            let (Report { summary, .. }, quantized) = step(&mut lossy, seed, 70);
            assert_eq!(
                (summary.overshoot(), summary.planned),
                (Bytes::ZERO, is_planned),
                "seed {seed}"
            );
            assert!(quantized == 0 || !summary.quantized.unwrap().is_empty(), "seed {seed}");
            assert!(seed < 15 || quantized > 0, "seed {seed}");
            let (Report { summary: plain, .. }, quantized) = step(&mut exact, seed, 70);
            assert_eq!((quantized, summary.plain_peak), (0, plain.plain_peak), "seed {seed}");
            assert!(!is_planned || summary.recomputed_ops <= plain.recomputed_ops, "seed {seed}");
            lossy_ops += summary.recomputed_ops;
            exact_ops += plain.recomputed_ops;
        }
    }
    assert!(10 * lossy_ops < 9 * exact_ops, "{lossy_ops} against {exact_ops}");
}

#[test]
fn a_step_that_fits_is_not_quantized() {
    let mut driver = lossy(Limit::Bytes(SIZE * 80), false);
    for _ in 0..3 {
        let (Report { summary, .. }, quantized) = step(&mut driver, 0, 70);
        assert_eq!((quantized, summary.quantized.unwrap().len()), (0, 0));
    }
}

#[test]
fn a_plan_for_another_step_does_no_harm() {
    let mut driver = lossy(Limit::Bytes(SIZE * 20), true);
    for (seed, length) in [(0, 60), (0, 60), (0, 200), (1, 60), (0, 30), (0, 60)] {
        assert_eq!(step(&mut driver, seed, length).0.summary.overshoot(), Bytes::ZERO);
    }
}

#[test]
fn the_tradeoff_counts_on_quantizing() {
    let limit = Limit::Bytes(SIZE * 80);
    let [lossy, exact] = [lossy(limit, false), Driver::new(limit, false)].map(|mut driver| {
        let choices = step(&mut driver, 0, 70).0.tradeoff().unwrap();
        choices.iter().find(|it| it.peak <= choices[0].peak * 2 / 3).unwrap().slowdown
    });
    assert!(lossy < 0.9 * exact, "{lossy} against {exact}");
}
