//! The closing table of `lowtide demo`.

use crate::size::Bytes;
use crate::table::table;

/// One way of training, measured.
#[derive(Clone, Debug)]
pub struct DemoRun {
    /// What was used to save memory.
    pub name: String,
    /// The highest growth of any step above what was live before it.
    pub peak: u64,
    /// The time of each step.
    pub seconds: Vec<f64>,
    /// The last step's loss.
    pub loss: f64,
    /// Whether the final weights equal the first run's, bit for bit.
    pub identical: bool,
}

impl DemoRun {
    fn median_seconds(&self) -> f64 {
        let mut seconds = self.seconds.clone();
        seconds.sort_by(f64::total_cmp);
        seconds.get(seconds.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
    }
}

/// Compares `runs` with the first of them.
pub fn demo_table(runs: &[DemoRun]) -> String {
    let Some(plain) = runs.first() else { return String::new() };
    let header = ["", "step peak", "of plain", "median step", "time", "last loss", "weights"];
    let rows = runs.iter().enumerate().map(|(index, run)| {
        let weights = match (index, run.identical) {
            (0, _) => "reference",
            (_, true) => "identical",
            (_, false) => "DIFFERENT",
        };
        vec![
            run.name.clone(),
            Bytes(run.peak).to_string(),
            format!("{:.0}%", 100.0 * run.peak as f64 / plain.peak.max(1) as f64),
            format!("{:.2} s", run.median_seconds()),
            format!("{:+.0}%", 100.0 * (run.median_seconds() / plain.median_seconds() - 1.0)),
            format!("{:.4}", run.loss),
            weights.to_owned(),
        ]
    });
    table(std::iter::once(header.map(String::from).to_vec()).chain(rows), &[1, 2, 3, 4, 5])
}

/// Says whose doing it is that lowtide's weights differ from the plain run's.
pub fn demo_difference(device: &str, plain_repeats: bool) -> String {
    if plain_repeats {
        format!(
            "Two plain runs agree and lowtide differs from them, so lowtide is at fault.\nhelp: \
             paste this, and the output of `lowtide check --device {device}`, into a bug report"
        )
    } else {
        format!(
            "Two plain runs differ on {device}, so there is no one result for lowtide to equal.\n\
             help: `lowtide check --device {device}` compares models that may repeat there"
        )
    }
}
