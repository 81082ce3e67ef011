//! What a chunked call tells its user.

use std::fmt;

use lowtide_text::Bytes;

/// With 8 significant bits, a longer sum is more than about 1% off.
const MOST_BFLOAT16_TERMS: u64 = 32;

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

impl Account {
    /// Why the gradients will be less precise than the full batch's, if they will.
    pub fn warning(&self, sums_in_bfloat16: bool) -> Option<String> {
        (sums_in_bfloat16 && self.chunks > MOST_BFLOAT16_TERMS).then(|| {
            format!(
                "lowtide.chunked: the weights are bfloat16, and so is the sum of their gradients \
                 over more than {MOST_BFLOAT16_TERMS} chunks, which can be off by several percent. \
                 Use float32 weights under autocast, or larger chunks."
            )
        })
    }
}
