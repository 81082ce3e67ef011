//! The exact text that users see.

use lowtide_text::*;

const MIB: Bytes = Bytes(1 << 20);

fn holders() -> Vec<Holder> {
    let holder = |kind, module: Option<&str>, mib: u64| Holder {
        kind,
        module: module.map(String::from),
        bytes: MIB * mib,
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
        limit: Some(Bytes(600_000_000)),
        peak: MIB * 575,
        plain_peak: MIB * 2300,
        recomputed_ops: 212,
        quantized: None,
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
    insta::assert_snapshot!(summary.render(Floor { bytes: MIB * 520, is_lower_bound: false }));
}

#[test]
fn a_limit_out_of_reach() {
    insta::assert_snapshot!(BudgetFailure {
        device: "cpu".into(),
        kind: LimitKind::Extra,
        limit: Some(MIB * 100),
        floor: Floor { bytes: MIB * 520, is_lower_bound: true },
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
fn a_lossy_step_says_what_it_quantized() {
    let quantized = |op: &str, count: u64| Quantized {
        site: OpSite { op: op.into(), line: "train.py:12".into(), module: None },
        count,
        bytes: MIB * count * 4,
    };
    let quantized = Some(vec![quantized("aten.gelu.default", 1), quantized("aten.mm.default", 6)]);
    let summary = StepSummary { quantized, holders: Vec::new(), ..step() };
    let text = summary.render(Floor { bytes: MIB, is_lower_bound: false });
    assert!(text.contains("7 saved tensors to FP8 (28.0 MiB), so the gradients are approximate"));
    assert!(text.contains(
        "quantized to FP8:\n  24.0 MiB  6 saved tensors from aten.mm.default at train.py:12\n   \
         4.0 MiB  1 saved tensor from aten.gelu.default at train.py:12"
    ));
    let mut tally = Tally::default();
    tally.add(&summary, false);
    assert!(tally.render("train.py").contains("quantized to FP8  in 1 step"));
}
