//! What Python saw while it ran a case. `lowtide/_check/evidence.py` has the same fields.

use serde::{Deserialize, Serialize};

/// The measurements of one case, with no judgement.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Evidence {
    /// Plain PyTorch cannot do it on this device.
    Skipped {
        /// What is missing, or the plain run's exception.
        reason: String,
        /// The kind of reason.
        cause: SkipCause,
    },
    /// lowtide raised an exception, or warned, outside a budgeted step.
    Raised {
        /// Its type and message.
        error: String,
    },
    /// A model was trained plainly and under a budget.
    Trained {
        /// With PyTorch's default settings.
        default: Box<Comparison>,
        /// Repeated in deterministic mode, because the plain runs differed.
        deterministic: Option<Box<Comparison>>,
        /// Why that repeat was not possible.
        obstacle: Option<String>,
        /// For an FP8 model, the same model unconverted.
        bfloat16: Option<Unconverted>,
    },
    /// Statements that must all hold.
    Claims {
        /// Each statement, and whether it does.
        claims: Vec<(String, bool)>,
    },
    /// Copies between the device and the host were timed.
    Transfers(Transfers),
    /// A correct model was audited.
    Audited {
        /// How many calls were compared with a reference.
        checked: u64,
        /// What the audit reported.
        findings: Vec<String>,
        /// The relative error of the plain gradients against float64 on the CPU.
        device_error: f64,
    },
}

/// Why a case was skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SkipCause {
    /// This kind of device has no such feature.
    Missing,
    /// The plain run failed.
    Failed,
    /// The device had too little free memory.
    OutOfMemory,
}

/// One forward and backward.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Step {
    /// How far memory rose, by PyTorch's meter.
    pub peak_bytes: u64,
    /// On CUDA, the same peak with the weights and all else that was live before.
    pub max_memory_allocated: Option<u64>,
    /// Wall time, with the device synchronized.
    pub seconds: f64,
    /// The peak in the budget's own report.
    pub reported_peak_bytes: Option<u64>,
    /// How many ops ran again.
    pub recomputed_ops: u64,
    /// What the budget expected, as a share of the plain step's time.
    pub predicted_slowdown: Option<f64>,
    /// lowtide's warnings.
    pub warnings: Vec<String>,
}

/// One model, trained from the same seed in several ways.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Comparison {
    /// The second plain run.
    pub plain: Vec<Step>,
    /// The run under `torch.utils.checkpoint`; empty if that failed.
    pub checkpoint: Vec<Step>,
    /// The steps that finished under the budget.
    pub lowtide: Vec<Step>,
    /// The first tensor in which the plain runs differ.
    pub plain_difference: Option<String>,
    /// The first tensor in which the budgeted run differs from the first plain one.
    pub difference: Option<String>,
    /// The exception that ended the budgeted run.
    pub error: Option<String>,
    /// The growth allowed; `None` if replay was forced instead.
    pub limit_bytes: Option<u64>,
    /// PyTorch keeps no peak for this device, so the peaks are samples.
    pub peaks_are_sampled: bool,
    /// cuDNN was in benchmark mode, in which the first step may pass the limit.
    pub first_step_searches: bool,
    /// The case is about the budget's own meter, which must agree with PyTorch's.
    pub compares_meters: bool,
}

/// An FP8 model before its conversion.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Unconverted {
    /// Its plain run.
    pub steps: Vec<Step>,
    /// The relative error of the FP8 gradients against its own.
    pub gradient_error: f64,
}

/// The times of copies of one buffer.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Transfers {
    /// Its size.
    pub bytes: u64,
    /// From the device.
    pub to_host_seconds: f64,
    /// To the device.
    pub from_host_seconds: f64,
    /// Some kernels alone; `None` on a device with one stream.
    pub compute_seconds: Option<f64>,
    /// Those kernels, and the copy to the host on another stream.
    pub together_seconds: Option<f64>,
}

/// The time of a run's fastest step. The first is left out, because it has no plan yet.
pub(super) fn best_seconds(steps: &[Step]) -> Option<f64> {
    steps.iter().skip(1).map(|step| step.seconds).min_by(f64::total_cmp)
}

impl Evidence {
    /// Reads what Python wrote.
    pub fn from_json(text: &str) -> serde_json::Result<Evidence> {
        serde_json::from_str(text)
    }
}

impl Comparison {
    /// The budgeted steps that must hold the limit, numbered from 1.
    pub(super) fn bound_steps(&self) -> impl Iterator<Item = (usize, &Step)> {
        (1..).zip(&self.lowtide).skip(usize::from(self.first_step_searches))
    }

    pub(super) fn recomputed_ops(&self) -> u64 {
        self.lowtide.iter().map(|step| step.recomputed_ops).sum()
    }

    /// Whether the budgeted run equals the plain ones, if there is one result to equal.
    pub(super) fn is_equal(&self) -> Option<bool> {
        (self.plain_difference.is_none() && self.error.is_none())
            .then_some(self.difference.is_none())
    }
}
