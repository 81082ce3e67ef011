//! The exact text that users see.

use lowtide_report::*;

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

#[test]
fn a_step() {
    let summary = StepSummary {
        device: "cuda:0".into(),
        kind: LimitKind::Total,
        limit: Some(600_000_000),
        peak: 575 * MIB,
        plain_peak: 2300 * MIB,
        recomputed_ops: 212,
        slowdown: 0.124,
        planned: true,
        counting: Counting::Sampled,
        holders: holders(),
        notes: Vec::new(),
    };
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
