//! The verdicts of `lowtide check`, and the exact text that it prints.

use lowtide_text::check::*;

const MIB: u64 = 1 << 20;

fn steps(peak: u64, seconds: f64) -> Vec<Step> {
    let step = |seconds| Step { peak_bytes: peak, seconds, ..Step::default() };
    vec![step(1.0), step(2.0 * seconds), step(seconds)]
}

/// A comparison with nothing wrong, after `change`.
fn comparison(change: impl FnOnce(&mut Comparison)) -> Box<Comparison> {
    let budgeted = |step| Step {
        reported_peak_bytes: Some(60 * MIB),
        recomputed_ops: 40,
        predicted_slowdown: Some(0.12),
        ..step
    };
    let mut run = Comparison {
        plain: steps(100 * MIB, 0.040),
        checkpoint: steps(30 * MIB, 0.052),
        lowtide: steps(60 * MIB, 0.046).into_iter().map(budgeted).collect(),
        limit_bytes: Some(60 * MIB),
        ..Comparison::default()
    };
    change(&mut run);
    Box::new(run)
}

fn trained(change: impl FnOnce(&mut Comparison)) -> Evidence {
    let default = comparison(change);
    Evidence::Trained { default, deterministic: None, obstacle: None, bfloat16: None }
}

/// The plain runs differ by default, and `repeat` is the outcome in deterministic mode.
fn racy(repeat: Result<Box<Comparison>, &str>) -> Evidence {
    Evidence::Trained {
        default: comparison(unrepeatable),
        obstacle: repeat.as_ref().err().map(|it| it.to_string()),
        deterministic: repeat.ok(),
        bfloat16: None,
    }
}

fn unrepeatable(run: &mut Comparison) {
    wrong(run);
    run.plain_difference = run.difference.clone();
}

fn wrong(run: &mut Comparison) {
    run.difference = Some("embed.weight.grad at step 1".into());
}

fn overshoot(run: &mut Comparison, step: usize) {
    run.lowtide[step].peak_bytes += 1;
    run.lowtide[step].warnings.push("lowtide: this step passed its limit of 60.0 MiB".into());
}

fn searching(change: impl FnOnce(&mut Comparison)) -> Evidence {
    trained(|run| {
        run.first_step_searches = true;
        change(run);
    })
}

fn fp8(gradient_error: f64) -> Evidence {
    Evidence::Trained {
        default: comparison(|run| run.limit_bytes = None),
        deterministic: None,
        obstacle: None,
        bfloat16: Some(Unconverted { steps: steps(MIB, 0.032), gradient_error }),
    }
}

fn audited(checked: u64, findings: &[&str], device_error: f64) -> Evidence {
    let findings = findings.iter().map(|it| it.to_string()).collect();
    Evidence::Audited { checked, findings, device_error }
}

fn claims(holds: bool) -> Evidence {
    Evidence::Claims { claims: vec![("a packed mask equals the CPU's".into(), holds)] }
}

fn skipped(cause: SkipCause) -> Evidence {
    Evidence::Skipped { reason: "cpu has no cuDNN".into(), cause }
}

fn check_of(cases: Vec<(&str, Evidence)>) -> (Check, String) {
    let versions = [("lowtide", "0.1.0"), ("PyTorch", "2.16.0")];
    let versions = versions.map(|(name, value)| (name.into(), value.into())).to_vec();
    let mut check = Check::new("cuda:0".into(), "large".into(), versions);
    let mut text = vec![check.opening()];
    text.extend(cases.into_iter().map(|(name, evidence)| check.add(name.into(), evidence)));
    text.extend([String::new(), check.closing()]);
    (check, text.join("\n"))
}

#[test]
fn what_is_no_fault() {
    let transfers = Transfers {
        bytes: 250_000_000,
        to_host_seconds: 0.010,
        from_host_seconds: 0.008,
        compute_seconds: Some(0.012),
        together_seconds: Some(0.013),
    };
    let sampled = |run: &mut Comparison| {
        run.peaks_are_sampled = true;
        run.lowtide[1].peak_bytes += MIB;
    };
    let (check, text) = check_of(vec![
        ("meter", trained(|run| run.compares_meters = true)),
        ("checksum", claims(true)),
        ("repeated", racy(Ok(comparison(|_| ())))),
        ("never-repeats", racy(Ok(comparison(unrepeatable)))),
        ("cannot-repeat", racy(Err("no deterministic kernel"))),
        ("idle", trained(|run| run.lowtide.iter_mut().for_each(|it| it.recomputed_ops = 0))),
        ("search", searching(|run| overshoot(run, 0))),
        ("sampled", trained(sampled)),
        ("no-checkpoint", trained(|run| run.checkpoint.clear())),
        ("fp8", fp8(0.06)),
        ("lacking", skipped(SkipCause::Missing)),
        ("transfers", Evidence::Transfers(transfers)),
        ("audit", audited(500, &[], 1e-6)),
        ("faulty-device", audited(500, &["aten.mm is wrong"], 3.0)),
    ]);
    assert_eq!(check.status(), 0);
    insta::assert_snapshot!(text);
}

#[test]
fn what_is_a_fault() {
    let raised = |run: &mut Comparison| {
        unrepeatable(run);
        run.lowtide.clear();
        run.error = Some("ReplayError: other bytes\nhelp: keep it".into());
    };
    let miscounted = |run: &mut Comparison| {
        run.compares_meters = true;
        run.lowtide[2].peak_bytes -= 512;
    };
    let warning = "lowtide does not work with torch.compile";
    let cases = vec![
        ("wrong", trained(wrong)),
        ("wrong-repeat", racy(Ok(comparison(wrong)))),
        ("over", trained(|run| overshoot(run, 0))),
        ("over-later", searching(|run| overshoot(run, 1))),
        ("warned", searching(|run| run.lowtide[0].warnings.push(warning.into()))),
        ("raised", trained(raised)),
        ("meter", trained(miscounted)),
        ("checksum", claims(false)),
        ("fp8", fp8(0.9)),
        ("false-alarm", audited(500, &["aten.mm is wrong"], 1e-6)),
        ("blind", audited(0, &[], 1e-6)),
        ("crash", Evidence::Raised { error: "TypeError: no".into() }),
    ];
    assert!(cases.iter().all(|(_, evidence)| judge(evidence).verdict == Verdict::Fault));
    let (check, text) = check_of(cases);
    assert_eq!(check.status(), 1);
    insta::assert_snapshot!(text);
}

#[test]
fn a_check_that_proves_nothing_does_not_pass() {
    for (cases, status) in [
        (vec![skipped(SkipCause::Missing)], 2),
        (vec![claims(true), skipped(SkipCause::Missing)], 0),
        (vec![claims(true), skipped(SkipCause::Failed)], 2),
        (vec![claims(true), skipped(SkipCause::OutOfMemory)], 2),
        (vec![claims(true), racy(Err("no deterministic kernel"))], 2),
        (vec![trained(|_| ()), skipped(SkipCause::OutOfMemory)], 0),
    ] {
        let (check, text) = check_of(cases.into_iter().map(|it| ("case", it)).collect());
        assert_eq!(check.status(), status, "{text}");
        assert_eq!(text.contains("Nothing was proved.\nhelp: "), status == 2);
    }
}

#[test]
fn the_json() {
    let last_steps = trained(|run| {
        for steps in [&mut run.plain, &mut run.checkpoint, &mut run.lowtide] {
            steps.drain(..2);
        }
    });
    let (check, _) = check_of(vec![("bert", last_steps), ("lstm", skipped(SkipCause::Missing))]);
    insta::assert_snapshot!(check.to_json().unwrap());
}

#[test]
fn the_limit_stays_within_the_reach_of_checkpointing() {
    assert_eq!(limit_for(1000, None), 600);
    assert_eq!(limit_for(1000, Some(300)), 600);
    assert_eq!(limit_for(1000, Some(800)), 850);
}
