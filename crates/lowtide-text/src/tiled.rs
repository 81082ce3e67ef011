//! What a step made a tile of rows at a time.

use std::fmt;

use crate::failure::OpSite;
use crate::refusal::short;
use crate::size::Bytes;
use crate::table::table;

/// The chains of row-wise ops that began at one line of code, in any layer.
#[derive(Clone, Debug)]
pub struct Tiled {
    /// The first op of the first of them.
    pub site: OpSite,
    /// How many there were.
    pub count: u64,
    /// The size of all their first results.
    pub bytes: Bytes,
    /// The most rows that one had.
    pub rows: u64,
    /// Their width.
    pub width: u64,
    /// The most rows in a tile; 0 if no tile was ever made.
    pub tile_rows: u64,
    /// They began with a matrix product that was tiled too.
    pub is_product: bool,
}

impl Tiled {
    /// Its shape, and how and where it was tiled.
    pub(crate) fn describe(&self) -> [String; 2] {
        let Tiled { site, count, rows, width, tile_rows, is_product, .. } = self;
        let start = if *is_product { "from" } else { "after" };
        let place = match count {
            1 => site.to_string(),
            _ => format!("{} at {}, {count} times", site.op, short(&site.line)),
        };
        [format!("{rows} x {width}"), format!("{tile_rows} rows at a time, {start} {place}")]
    }
}

const KEEP: &str = "help: put the code that makes it inside `with lowtide.keep():`, and zero the \
                    gradients before the next step";

/// The error for a deferred tensor, an input of so many `bytes` of which was written unseen.
pub fn changed_since_deferred(bytes: Bytes) -> String {
    format!(
        "cannot make a tensor that lowtide had put off: an input of {bytes} has been modified by an \
         inplace operation, or resized, where lowtide could not copy it first (in backward, on \
         another thread, through NumPy, or after the budget's block)\n{KEEP}"
    )
}

/// The error for a whole product of these sizes whose second run differed from its first.
pub fn product_differs(rows: u64, width: u64) -> String {
    format!(
        "recomputing a matrix product of {rows} x {width} gave other bytes than its first run\nthe \
         kernel is not deterministic, or a factor was written behind PyTorch's back (through a raw \
         pointer, NumPy, .data or another thread)\n{KEEP}"
    )
}

pub(crate) struct Tilings<'a>(pub &'a [Tiled]);

impl Tilings<'_> {
    pub fn total(&self) -> String {
        let count: u64 = self.0.iter().map(|it| it.count).sum();
        let chains = format!("{count} chain{} of ops", if count == 1 { "" } else { "s" });
        match self.0.iter().any(|it| it.is_product) {
            true => format!("{chains}, products too, so results agree to rounding"),
            false => chains,
        }
    }
}

impl fmt::Display for Tilings<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tiled:\n{}", table(self.0.iter().map(|it| it.describe().into()), &[0]))
    }
}
