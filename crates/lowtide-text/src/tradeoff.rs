//! The predicted curve of peak against time.

use crate::offloaded::Offloaded;
use crate::size::{Bytes, LimitKind};
use crate::table::table;

/// One point of the curve. Sizes are of the limit's kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// The limit to ask for.
    pub limit: Bytes,
    /// The peak that it should give.
    pub peak: Bytes,
    /// What is off the device besides.
    pub offloaded: Offloaded,
    /// The time spent recording, recomputing and waiting for transfers, as a share of the plain step's.
    pub slowdown: f64,
}

/// Lists `choices`, the first of which recomputes nothing.
pub fn tradeoff_table(choices: &[Choice], kind: LimitKind) -> String {
    let plain = choices.first().map_or(Bytes::ZERO, |it| it.peak + it.offloaded.total());
    let row = |choice: &Choice| {
        vec![
            choice.peak.to_string(),
            format!("{:.0}%", 100.0 * choice.peak.share_of(plain)),
            format!("{:+.1}%", 100.0 * choice.slowdown),
            format!("Budget({kind}={})", choice.limit.0),
        ]
    };
    let header = ["peak", "of plain", "slowdown", "to get it"].map(String::from).to_vec();
    let mut rows = Vec::from_iter(std::iter::once(header).chain(choices.iter().map(row)));
    if choices.iter().any(|choice| choice.offloaded.total() > Bytes::ZERO) {
        let sizes = choices.iter().map(|choice| choice.offloaded.to_string());
        let column = std::iter::once("offloaded".to_owned()).chain(sizes);
        rows.iter_mut().zip(column).for_each(|(row, cell)| row.insert(3, cell));
    }
    table(rows, &[0, 1, 2])
}
