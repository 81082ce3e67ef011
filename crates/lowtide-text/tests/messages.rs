//! The exact text that users see.

use lowtide_text::*;

const MIB: u64 = 1 << 20;

fn holders() -> Vec<Holder> {
    let holder = |kind, module: Option<&str>, mib| Holder {
        kind,
        module: module.map(String::from),
        bytes: mib * MIB,
    };
    let layers =
        (0..6).map(|i| holder(HolderKind::Saved, Some(&format!("layers.{i} (MLP)")), 10 + i));
    let others = [
        holder(HolderKind::Earlier, None, 300),
        holder(HolderKind::Working, None, 0),
        holder(HolderKind::InUse, Some("head (Linear)"), 200),
    ];
    layers.chain(others).collect()
}

fn step() -> StepSummary {
    StepSummary {
        device: "cuda:0".into(),
        kind: LimitKind::Total,
        limit: Some(600_000_000),
        peak: 575 * MIB,
        plain_peak: 2300 * MIB,
        recomputed_ops: 212,
        rounded: None,
        slowdown: 0.124,
        planned: true,
        counting: Counting::Sampled,
        holders: holders(),
        notes: Vec::new(),
    }
}

#[test]
fn a_step() {
    let summary = step();
    insta::assert_snapshot!(summary.render(Floor { bytes: 520 * MIB, is_lower_bound: false }));
}

#[test]
fn a_limit_out_of_reach() {
    insta::assert_snapshot!(BudgetFailure {
        device: "cpu".into(),
        kind: LimitKind::Extra,
        limit: Some(100 * MIB),
        floor: Floor { bytes: 520 * MIB, is_lower_bound: true },
        shortfall: Shortfall::Step,
        holders: holders(),
        notes: Vec::new(),
    });
}

#[test]
fn a_mismatch() {
    let site = |op: &str| OpSite {
        op: op.into(),
        line: "train.py:12".into(),
        module: Some("gate (Router)".into()),
    };
    insta::assert_snapshot!(ReplayFailure {
        cause: ReplayCause::Checksum,
        site: site("aten.add.Tensor"),
        suspects: vec![site("aten.index_add.default")],
    });
}

#[test]
fn a_lossy_step_says_what_it_rounded() {
    let rounded = |op: &str, count| Rounded {
        site: OpSite { op: op.into(), line: "train.py:12".into(), module: None },
        count,
        bytes: count * 4 * MIB,
    };
    let rounded = Some(vec![rounded("aten.gelu.default", 1), rounded("aten.mm.default", 6)]);
    let summary = StepSummary { rounded, holders: Vec::new(), ..step() };
    let text = summary.render(Floor { bytes: MIB, is_lower_bound: false });
    assert!(text.contains("7 saved tensors to FP8 (28.0 MiB), so the gradients are approximate"));
    assert!(text.contains(
        "rounded to FP8:\n  24.0 MiB  6 saved tensors from aten.mm.default at train.py:12\n   \
         4.0 MiB  1 saved tensor from aten.gelu.default at train.py:12"
    ));
    let mut tally = Tally::default();
    tally.add(&summary, false);
    assert!(tally.render("train.py").contains("rounded to FP8  in 1 step"));
}
