//! What profiles and estimates print besides the views that all timelines share.

use lowtide_text::{Bytes, table};
use lowtide_timeline::Usage;

/// Lists `rows`, which are grouped `by` that word.
pub fn usage_table(by: &str, rows: &[Usage]) -> String {
    let header = ["at the peak", "allocated", "blocks", "most active", "most reserved", by];
    let row = |usage: &Usage| {
        let size = |bytes| Bytes(bytes).to_string();
        vec![
            size(usage.at_peak),
            size(usage.allocated),
            usage.count.to_string(),
            size(usage.peak_active),
            size(usage.peak_reserved),
            usage.name.replace(char::is_control, "\u{fffd}"),
        ]
    };
    let header = header.map(String::from).to_vec();
    table(std::iter::once(header).chain(rows.iter().map(row)), &[0, 1, 2, 3, 4])
}
