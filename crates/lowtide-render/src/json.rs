//! What `--json` prints. Scripts rely on these keys.

use lowtide_timeline::{Trace, Verdict};
use serde::Serialize;

use crate::Named;

#[derive(Serialize)]
struct Report<'a> {
    devices: Vec<DevicePeaks<'a>>,
}

#[derive(Serialize)]
struct DevicePeaks<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    device: String,
    peak_active: u64,
    peak_reserved: u64,
}

#[derive(Serialize)]
struct Answer {
    fits: bool,
    peak_active: u64,
    peak_reserved: u64,
    smallest_capacity: u64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unverified: bool,
}

/// The peaks of every device. With several files, each entry also names its `file`.
pub fn peaks_json(files: &[Named]) -> String {
    let mut devices = Vec::new();
    for named in files {
        devices.extend(named.timeline.traces.iter().map(|trace: &Trace| {
            let peaks = trace.peaks();
            DevicePeaks {
                file: (files.len() > 1).then_some(named.name),
                device: trace.device.to_string(),
                peak_active: peaks.active,
                peak_reserved: peaks.reserved,
            }
        }));
    }
    to_json(&Report { devices })
}

/// For MPS, the peaks are the lower and the upper bound, and `unverified` is there and true.
pub fn verdict_json(verdict: &Verdict) -> String {
    to_json(&Answer {
        fits: verdict.fits,
        peak_active: verdict.peaks.active,
        peak_reserved: verdict.peaks.reserved,
        smallest_capacity: verdict.smallest_capacity,
        unverified: verdict.bounds.is_some(),
    })
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plain data can always be written as JSON")
}
