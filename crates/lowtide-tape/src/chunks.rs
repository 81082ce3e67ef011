//! What a chunked call needs from the tape.
//!
//! Without a budget each chunk is a checkpoint region. Under one, chunks are ordinary code, so that
//! the planner keeps whatever there is room for.

use crate::backend::{Backend, Done};
use crate::tape::Tape;

/// The state of memory between two chunks.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The bytes that would be in use if nothing had been dropped.
    pub plain: u64,
    /// What the limit leaves if everything is dropped; `None` if there is no limit.
    pub room: Option<u64>,
    /// The bytes that only the tape holds, and that it cannot make again.
    pub pinned: u64,
    /// The bytes that it could make again, but has room to keep.
    pub spare: u64,
    /// How many values, ops and handles are on record.
    pub records: u64,
}

impl<B: Backend> Tape<B> {
    /// Begins a chunked call. If it `measures`, its ops are recorded even where there is much room.
    pub fn begin_chunks(&mut self, measures: bool) -> Done<(), B> {
        self.chunk_depth += 1;
        if measures { self.start_recording() } else { Ok(()) }
    }

    /// Undoes one [`Tape::begin_chunks`], even one that failed.
    pub fn end_chunks(&mut self) {
        self.chunk_depth = self.chunk_depth.saturating_sub(1);
    }

    /// Whether a chunked call is running.
    pub fn in_chunks(&self) -> bool {
        self.chunk_depth > 0
    }

    /// Takes over what the user has let go, and looks at memory.
    pub fn footprint(&mut self) -> Done<Footprint, B> {
        self.close_step()?;
        self.open_step_if_offered()?;
        let spare = self.graph.private_bytes();
        let lasting = self.block.as_ref().map_or(0, |block| block.now.saturating_sub(spare));
        let ceiling = self.block.as_ref().and_then(|block| block.ceiling);
        Ok(Footprint {
            plain: lasting + self.plain_saved_bytes,
            room: ceiling.map(|ceiling| ceiling.saturating_sub(lasting)),
            pinned: self.holdings.pinned(),
            spare,
            records: self.record_count() as u64,
        })
    }

    /// The bytes of the weights that recorded ops have read and that will get gradients.
    pub fn trained_bytes(&self) -> u64 {
        let trained = self.links.values().filter(|&&id| self.entries[id].is_trained);
        trained.map(|&id| self.graph[id].bytes()).sum()
    }
}
