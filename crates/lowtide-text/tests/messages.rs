//! The exact text that users see.

use lowtide_text::*;

const MIB: Bytes = Bytes(1 << 20);

const GIB: Bytes = Bytes(1 << 30);

fn holders() -> Holders {
    let activation = |kind, class: &str, path: &str, mib: u64| Activation {
        kind,
        group: class.into(),
        module: Some(format!("{path} ({class})")),
        bytes: MIB * mib,
    };
    let layers =
        (0..6).map(|i| activation(HolderKind::Saved, "MLP", &format!("layers.{i}"), 10 + i));
    let activations = layers.chain([activation(HolderKind::InUse, "Norm", "norm", 20)]).collect();
    Holders {
        weights: MIB * 100,
        state: MIB * 200,
        logits: MIB * 180,
        activations,
        ..Holders::default()
    }
}

fn failure() -> BudgetFailure {
    BudgetFailure {
        offloaded: Default::default(),
        unused_tier: None,
        inexact_floor: None,
        tiled_logits: None,
        device: "cuda:0".into(),
        kind: LimitKind::Total,
        limit: None,
        offset: Bytes::ZERO,
        floor: Floor { bytes: MIB * 575, is_lower_bound: true },
        refusal: None,
        stage: Stage::Backward,
        site: Some(OpSite {
            op: "aten._log_softmax.default".into(),
            line: "train.py:12".into(),
            module: None,
        }),
        holders: holders(),
        room: MIB * 450,
        logits: Some(Logits {
            rows: 1536,
            width: 10240,
            head: Some("head (Linear)".into()),
            is_whole: true,
        }),
        is_at_logits: true,
        census: Census::default(),
        notes: Vec::new(),
    }
}

fn step() -> StepSummary {
    StepSummary {
        offloading: Default::default(),
        tiled: Vec::new(),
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
        notes: Vec::new(),
    }
}

#[test]
fn a_step() {
    let summary = step();
    insta::assert_snapshot!(
        summary.render(Floor { bytes: MIB * 520, is_lower_bound: false }, &holders())
    );
}

#[test]
fn a_limit_out_of_reach() {
    let failure = BudgetFailure { limit: Some(MIB * 450), ..failure() };
    insta::assert_snapshot!(failure);
}

#[test]
fn a_refusal_in_backward() {
    let lines = vec!["train.py:14".into(), "/env/site-packages/trainer/loop.py:80".into()];
    let refusal = Refusal {
        requested: Some(MIB * 60),
        fragmented: MIB * 15,
        free: MIB * 10,
        outside: MIB * 400,
        lines,
        node: Some("LogSoftmaxBackward0".into()),
        ..Refusal::default()
    };
    let failure = BudgetFailure { refusal: Some(refusal), room: MIB * 600, ..failure() };
    insta::assert_snapshot!(failure);
}

#[test]
fn each_allocators_message_is_read() {
    let cuda = "CUDA out of memory. Tried to allocate 1024.00 MiB. GPU 0 has a total capacity of \
                8.00 GiB of which 2.00 GiB is free. Process 7 has 5.00 GiB memory in use. LIMIT Of \
                the allocated memory 4.00 GiB is allocated by PyTorch, and 512.00 MiB is reserved \
                by PyTorch but unallocated.";
    let mps = "MPS backend out of memory (MPS allocated: 4.00 GB, other allocations: 1.00 GiB, \
               max allowed: 5.50 GiB). Tried to allocate 1.00 GiB on private pool.";
    let cpu = "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1073741824 bytes.";
    let (none, half) = (Bytes::ZERO, GIB / 2);
    for (message, expected) in [
        (cuda.replace("LIMIT", ""), (Some(GIB), Some(GIB * 4), half, GIB * 2, half * 3)),
        (
            cuda.replace("LIMIT", "5.00 GiB allowed;"),
            (Some(GIB), Some(GIB * 4), half, half, half * 3),
        ),
        (mps.into(), (Some(GIB), Some(GIB * 4), none, half, GIB)),
        (cpu.into(), (Some(GIB), None, none, none, none)),
        ("Tried to allocate more than 1EB memory.".into(), (None, None, none, none, none)),
    ] {
        let it = Refusal::parse(&message);
        assert_eq!((it.requested, it.allocated, it.fragmented, it.free, it.outside), expected);
    }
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
    let summary = StepSummary { quantized, ..step() };
    let text = summary.render(Floor { bytes: MIB, is_lower_bound: false }, &Holders::default());
    assert!(text.contains("7 saved tensors to FP8 (28.0 MiB), so the gradients are approximate"));
    assert!(text.contains(
        "quantized to FP8:\n  24.0 MiB  6 saved tensors from aten.mm.default at train.py:12\n   \
         4.0 MiB  1 saved tensor from aten.gelu.default at train.py:12"
    ));
    let mut tally = Tally::default();
    tally.add(&summary, false);
    assert!(tally.render("train.py").contains("quantized to FP8  in 1 step"));
}
