//! The predicted curve of peak against time.

use crate::size::{Bytes, LimitKind};
use crate::table::table;

/// One point of the curve. Sizes are of the limit's kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// The limit to ask for.
    pub limit: u64,
    /// The peak that it should give.
    pub peak: u64,
    /// The time spent recording and recomputing, as a share of the plain step's.
    pub slowdown: f64,
}

/// Lists `choices`, the first of which is the plain step.
pub fn tradeoff_table(choices: &[Choice], kind: LimitKind) -> String {
    let plain = choices.first().map_or(1, |choice| choice.peak.max(1));
    let row = |choice: &Choice| {
        vec![
            Bytes(choice.peak).to_string(),
            format!("{:.0}%", 100.0 * choice.peak as f64 / plain as f64),
            format!("{:+.1}%", 100.0 * choice.slowdown),
            format!("Budget({kind}={})", choice.limit),
        ]
    };
    let header = ["peak", "of plain", "slowdown", "to get it"].map(String::from).to_vec();
    table(std::iter::once(header).chain(choices.iter().map(row)), &[0, 1, 2])
}
