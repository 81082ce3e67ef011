//! What a chunked call tells its user.

use std::fmt;

use lowtide_report::Bytes;

/// What one call did, and what it left in memory besides its inputs and outputs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    /// The batch size.
    pub rows: u64,
    /// How many chunks ran.
    pub chunks: u64,
    /// The rows of the largest.
    pub size: u64,
    /// The values, ops and handles that it put on record.
    pub records: u64,
    /// Tensor bytes that cannot be recomputed.
    pub kept: u64,
    /// Tensor bytes that could be, but for which the budget had room.
    pub spare: u64,
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Account { rows, chunks, size, records, kept, spare } = *self;
        let plural = if chunks == 1 { "" } else { "s" };
        write!(f, "{rows} rows in {chunks} chunk{plural} of up to {size}; until backward: ")?;
        write!(f, "{records} records, {} that cannot be recomputed", Bytes(kept))?;
        if spare > 0 {
            write!(f, ", {} that the budget has room for", Bytes(spare))?;
        }
        Ok(())
    }
}

/// The warning for a batch norm in training mode.
pub fn batch_norm_warning(layer: &str) -> String {
    format!(
        "lowtide.chunked: the batch norm {layer} is in training mode, so it sees one chunk at a \
         time, and the result is not the full batch's. For whole-batch statistics, call the model \
         on the whole batch inside a lowtide.Budget instead."
    )
}
