//! Picks the size of each chunk for `size="auto"`.
//!
//! User code runs once, so there are no trial runs: the first chunks of the first call are small,
//! and are measured. The budget holds its limit whatever is picked, so a poor pick costs only time.

use std::collections::HashMap;

/// The first chunk. Batch norm needs two rows.
const PROBE_ROWS: u64 = 2;
/// With no limit to fill, chunks are as small as kernels still handle well.
const FRUGAL_ROWS: u64 = 8;
/// Backward works in about one part in this many of what forward saved.
const WORKING: u64 = 5;
/// A size stays while it is at most one part in this many below the ideal, so that plans stay valid.
const STEADY: u64 = 5;
const MOST_REMEMBERED: usize = 1024;

#[derive(Clone, Copy, Default)]
struct Known {
    /// The largest chunk measured, and what it saved.
    rows: u64,
    bytes: u64,
    gradients: u64,
    /// The size picked last.
    size: u64,
}

/// The state of one call.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// See [`crate::Batch::row_signature`].
    pub row_signature: u64,
    /// The rows still to run.
    pub remaining: u64,
    /// What the limit leaves; `None` if the aim is the lowest peak.
    pub room: Option<u64>,
}

/// What rows of each shape have needed.
#[derive(Default)]
pub struct Sizer(HashMap<u64, Known>);

impl Sizer {
    /// The rows of the next chunk.
    pub fn next(&mut self, cut: Cut) -> u64 {
        let most = match (cut.room, self.0.get_mut(&cut.row_signature)) {
            (None, _) => FRUGAL_ROWS,
            (Some(_), None) => PROBE_ROWS,
            (Some(room), Some(known)) => {
                let per_row = (known.bytes + known.bytes / WORKING).div_ceil(known.rows).max(1);
                let ideal = (room.saturating_sub(known.gradients) / per_row).max(PROBE_ROWS);
                if !(ideal - ideal / STEADY..=ideal).contains(&known.size) {
                    // A little under, since the outputs will take some of the room.
                    known.size = ideal - ideal / (4 * STEADY);
                }
                known.size
            }
        };
        even(cut.remaining, most)
    }

    /// The rows of the next chunk where nothing is saved or measured, as in evaluation.
    pub fn next_unmeasured(&self, cut: Cut, otherwise: u64) -> u64 {
        let size = self.0.get(&cut.row_signature).map_or(0, |known| known.size);
        even(cut.remaining, if size == 0 { otherwise } else { size })
    }

    /// A chunk of `rows` saved `bytes`. `gradients` is asked for the size of the weights' gradients.
    pub fn learn(&mut self, cut: Cut, rows: u64, bytes: u64, gradients: impl FnOnce() -> u64) {
        if self.0.len() >= MOST_REMEMBERED {
            self.0.clear();
        }
        let known = self.0.entry(cut.row_signature).or_default();
        // The larger the chunk, the less its fixed costs distort the figure for a row.
        if rows > known.rows {
            *known = Known { rows, bytes, gradients: gradients(), size: known.size };
        }
    }
}

/// The first of the fewest equal chunks of at most `most`, but never so that one row is left alone.
fn even(remaining: u64, most: u64) -> u64 {
    let rows = remaining.div_ceil(remaining.div_ceil(most).max(1));
    if remaining == rows + 1 { remaining } else { rows }
}
