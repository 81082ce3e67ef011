//! The table of `lowtide check`. Its columns are fixed, because rows are printed as they come.

use std::fmt::Write;

use super::evidence::{Comparison, Evidence, Step, best_seconds};
use super::verdict::{Judgement, Verdict};
use crate::size::Bytes;

fn lead(name: &str, result: &str) -> String {
    format!("{name:19} {result:8}")
}

fn columns([agree, equal, peak, limit, plain, checkpoint, ours, expected]: [&str; 8]) -> String {
    format!(
        "{agree:10} {equal:9} {peak:>10} {limit:>10} {plain:>9} {checkpoint:>10} {ours:>7} \
         {expected:>9}"
    )
}

pub(super) fn header() -> String {
    let names =
        ["plain runs", "lowtide", "peak", "limit", "plain", "checkpoint", "lowtide", "predicted"];
    format!("{} {}", lead("case", "result"), columns(names))
}

/// The row of a case, and below it whatever needs saying.
pub(super) fn case(name: &str, evidence: &Evidence, judgement: &Judgement) -> String {
    let result = match judgement.verdict {
        Verdict::Passed => "ok",
        Verdict::Fault => "FAULT",
        Verdict::Unproved => "unproved",
        Verdict::Measured => "measured",
        Verdict::Skipped => "skipped",
    };
    let mut text = lead(name, result);
    let mut notes = judgement.notes.iter();
    // Writing to a string cannot fail.
    if let Evidence::Trained { default, deterministic, .. } = evidence {
        let _ = write!(text, " {}", figures(default));
        if let Some(repeat) = deterministic {
            let _ = write!(text, "\n{} {}", lead("  deterministic", ""), figures(repeat));
        }
    } else if let Some(note) = notes.next() {
        let _ = write!(text, " {note}");
    }
    let faults = judgement.faults.iter().map(|fault| ("fault", fault));
    for (label, remark) in notes.map(|note| ("note", note)).chain(faults) {
        let _ = write!(text, "\n  {label}: {}", remark.trim_end().replace('\n', "\n    "));
    }
    text.lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
}

fn figures(run: &Comparison) -> String {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    let percent = |share: f64| format!("{:+.0}%", 100.0 * share);
    let plain = best_seconds(&run.plain);
    let slowdown = |steps: &[Step]| Some(percent(best_seconds(steps)? / plain? - 1.0));
    let peak = run.bound_steps().map(|(_, step)| step.peak_bytes).max();
    let about = if run.peaks_are_sampled { "~" } else { "" };
    let predicted = run.limit_bytes.and(run.lowtide.last()).and_then(|it| it.predicted_slowdown);
    columns([
        if run.plain_difference.is_none() { "agree" } else { "differ" },
        run.is_equal().map_or("-", |is_equal| if is_equal { "equal" } else { "DIFFERENT" }),
        &or_dash(peak.map(|peak| format!("{about}{}", Bytes(peak)))),
        &run.limit_bytes.map_or("forced".into(), |limit| Bytes(limit).to_string()),
        &or_dash(plain.map(|seconds| format!("{:.1} ms", 1e3 * seconds))),
        &or_dash(slowdown(&run.checkpoint)),
        &or_dash(slowdown(&run.lowtide)),
        &or_dash(predicted.map(percent)),
    ])
}
