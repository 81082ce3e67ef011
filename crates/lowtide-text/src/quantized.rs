//! What a lossy step stored as FP8.

use std::cmp::Reverse;
use std::fmt;

use crate::failure::OpSite;
use crate::size::Bytes;
use crate::table::table;

/// How many lines a table has before it sums up the rest.
const SITES_SHOWN: usize = 8;

/// The saved tensors that one line of code made, in any layer, and that were stored as FP8.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// The op that made them.
    pub site: OpSite,
    /// How many.
    pub count: u64,
    /// Their size as tensors.
    pub bytes: Bytes,
}

/// Shows the largest.
pub(crate) struct Quantizations<'a>(pub &'a [Quantized]);

impl Quantizations<'_> {
    pub fn total(&self) -> String {
        let count: u64 = self.0.iter().map(|it| it.count).sum();
        let bytes: Bytes = self.0.iter().map(|it| it.bytes).sum();
        match count {
            0 => "nothing, so the gradients are exact".into(),
            _ => format!("{} to FP8 ({bytes}), so the gradients are approximate", tensors(count)),
        }
    }
}

fn tensors(count: u64) -> String {
    format!("{count} saved tensor{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Quantizations<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sorted: Vec<_> = self.0.iter().collect();
        sorted.sort_by_key(|it| (Reverse(it.bytes), &it.site.line, &it.site.op));
        let (shown, rest) = sorted.split_at(sorted.len().min(SITES_SHOWN));
        let row = |group: &[&Quantized], origin: String| {
            let (bytes, count) =
                group.iter().fold((Bytes::ZERO, 0), |sum, it| (sum.0 + it.bytes, sum.1 + it.count));
            vec![bytes.to_string(), format!("{} from {origin}", tensors(count))]
        };
        let named =
            shown.iter().map(|&it| row(&[it], format!("{} at {}", it.site.op, it.site.line)));
        let others = (!rest.is_empty()).then(|| row(rest, "other ops".into()));
        write!(f, "quantized to FP8:\n{}", table(named.chain(others), &[0]))
    }
}
