//! Decides what the evidence of a case proves, and whose fault a failure is.

use serde::Serialize;

use super::evidence::{Comparison, Evidence, Transfers, Unconverted, best_seconds};
use crate::size::Bytes;

/// Quantizing moves these models' gradients by under a tenth; a wrong scale, by all of them.
const FP8_TOLERANCE: f64 = 0.25;
/// Float32 gradients that are further than this from float64's come from a faulty kernel.
const KERNEL_TOLERANCE: f64 = 0.01;

/// What a case proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// lowtide kept its promises.
    Passed,
    /// lowtide broke one.
    Fault,
    /// It ran with no fault, but there was nothing to compare.
    Unproved,
    /// It only takes figures.
    Measured,
    /// The device lacks something.
    Skipped,
}

/// A verdict with its reasons.
#[derive(Clone, Debug, Serialize)]
pub struct Judgement {
    /// The verdict.
    pub verdict: Verdict,
    /// Each promise that was broken.
    pub faults: Vec<String>,
    /// Whatever else the reader should know.
    pub notes: Vec<String>,
}

/// The limit for a model with these peaks: 60% of the plain one. Where kernel workspaces keep
/// checkpointing from getting well below that, it is a quarter of the way up from its peak.
pub fn limit_for(plain: u64, checkpoint: Option<u64>) -> u64 {
    let reachable = checkpoint.map_or(0, |peak| peak + plain.saturating_sub(peak) / 4);
    (plain / 5 * 3).max(reachable)
}

/// Judges one case.
pub fn judge(evidence: &Evidence) -> Judgement {
    let mut it = Judgement { verdict: Verdict::Passed, faults: Vec::new(), notes: Vec::new() };
    match evidence {
        Evidence::Skipped { reason, .. } => it.conclude(Verdict::Skipped, reason.clone()),
        Evidence::Raised { error } => it.faults.push(error.clone()),
        Evidence::Trained { default, deterministic, obstacle, bfloat16 } => {
            it.training(default, deterministic.as_deref(), obstacle.as_deref());
            if let Some(unconverted) = bfloat16 {
                it.fp8(default, unconverted);
            }
        }
        Evidence::Claims { claims } => {
            let broken = claims.iter().filter(|(_, holds)| !holds);
            it.faults.extend(broken.map(|(claim, _)| format!("it is not true that {claim}")));
            let held = claims.len() - it.faults.len();
            it.notes.push(format!("{held} of {} comparisons hold", claims.len()));
        }
        Evidence::Transfers(transfers) => it.conclude(Verdict::Measured, bandwidths(transfers)),
        Evidence::Audited { checked, findings, device_error } => {
            it.audit(*checked, findings, *device_error);
        }
    }
    if !it.faults.is_empty() {
        it.verdict = Verdict::Fault;
    }
    it
}

impl Judgement {
    fn conclude(&mut self, verdict: Verdict, reason: String) {
        self.verdict = verdict;
        self.notes.push(reason);
    }

    fn training(&mut self, default: &Comparison, repeat: Option<&Comparison>, why: Option<&str>) {
        self.faults = faults_of(default);
        let in_repeat = repeat.into_iter().flat_map(faults_of);
        self.faults.extend(in_repeat.map(|fault| format!("in deterministic mode, {fault}")));
        if let Some(tensor) = &default.plain_difference {
            self.notes.push(format!("plain runs differ in {tensor}, which is not lowtide's doing"));
        }
        let last = repeat.unwrap_or(default);
        if last.plain_difference.is_some() {
            let reason = match why {
                Some(why) => format!("deterministic mode is not possible: {why}"),
                None => "they differ in deterministic mode too".into(),
            };
            self.conclude(Verdict::Unproved, reason);
        } else if last.error.is_none() && last.recomputed_ops() == 0 {
            self.conclude(Verdict::Unproved, "nothing was recomputed".into());
        }
    }

    fn fp8(&mut self, converted: &Comparison, unconverted: &Unconverted) {
        let away = format!("{:.0}% from bfloat16's", 100.0 * unconverted.gradient_error);
        if unconverted.gradient_error > FP8_TOLERANCE {
            self.faults
                .push(format!("the FP8 gradients are {away}, more than quantization explains"));
        } else if let Some((fp8, bfloat16)) =
            best_seconds(&converted.plain).zip(best_seconds(&unconverted.steps))
        {
            let ratio = fp8 / bfloat16;
            self.notes.push(format!("{ratio:.2} times bfloat16's time; gradients {away}"));
        }
    }

    fn audit(&mut self, checked: u64, findings: &[String], device_error: f64) {
        if device_error > KERNEL_TOLERANCE {
            let percent = 100.0 * device_error;
            let reason = format!("PyTorch's own gradients are {percent:.0}% from float64's here");
            self.conclude(Verdict::Unproved, reason);
            self.notes.extend_from_slice(findings);
        } else if checked == 0 {
            self.faults.push("the audit checked no call".into());
        } else if findings.is_empty() {
            self.notes.push(format!("no finding in {checked} calls"));
        } else {
            let alarm = |finding| format!("the gradients are right, but the audit says: {finding}");
            self.faults.extend(findings.iter().map(alarm));
        }
    }
}

fn faults_of(run: &Comparison) -> Vec<String> {
    let mut faults = Vec::from_iter(run.error.clone());
    if let (Some(false), Some(tensor)) = (run.is_equal(), &run.difference) {
        faults.push(format!("the plain runs agree, but lowtide differs from them in {tensor}"));
    }
    for (number, step) in run.bound_steps() {
        let (peak, reported) = (step.peak_bytes, step.reported_peak_bytes.unwrap_or(0));
        let limit = run.limit_bytes.filter(|&limit| peak > limit && !run.peaks_are_sampled);
        if let Some(limit) = limit {
            faults.push(format!("step {number} passed the limit by {:#}", Bytes(peak - limit)));
        }
        if run.compares_meters && reported != peak {
            faults.push(format!(
                "in step {number} peak_bytes is {reported}, but PyTorch measured {peak}"
            ));
        }
    }
    for (number, step) in (1..).zip(&run.lowtide) {
        let is_forgiven = |warning: &str| {
            number == 1 && run.first_step_searches && warning.contains("passed its limit")
        };
        let warnings = step.warnings.iter().filter(|warning| !is_forgiven(warning));
        faults.extend(warnings.map(|warning| format!("step {number} warned: {warning}")));
    }
    faults
}

fn bandwidths(it: &Transfers) -> String {
    let rate = |seconds: f64| it.bytes as f64 / seconds / 1e9;
    let (out, back) = (rate(it.to_host_seconds), rate(it.from_host_seconds));
    let overlap = it.compute_seconds.zip(it.together_seconds).map(|(compute, together)| {
        let hidden = (compute + it.to_host_seconds - together) / compute.min(it.to_host_seconds);
        format!("; {:.0}% overlap with compute", 100.0 * hidden.clamp(0.0, 1.0))
    });
    format!("{out:.1} GB/s to the host, {back:.1} GB/s back{}", overlap.unwrap_or_default())
}
