//! Two switches for audits: dirty memory, and memory that no budget is charged for.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The pattern in the low half, and whether there is one in the high half.
static POISON: AtomicU64 = AtomicU64::new(0);

thread_local!(static UNCOUNTED: Cell<bool> = const { Cell::new(false) });

/// Fills each new host block with these four bytes, repeated. Returns the pattern before.
///
/// It holds for all threads, since a kernel's workers allocate too.
pub fn set_poison(pattern: Option<[u8; 4]>) -> Option<[u8; 4]> {
    let word = pattern.map_or(0, |bytes| 1 << 32 | u64::from(u32::from_ne_bytes(bytes)));
    decode(POISON.swap(word, Relaxed))
}

/// Hides this thread's new blocks from gauges, limits and profiles. Returns the setting before.
pub fn set_uncounted(uncounted: bool) -> bool {
    UNCOUNTED.replace(uncounted)
}

pub(crate) fn poison() -> Option<[u8; 4]> {
    decode(POISON.load(Relaxed))
}

pub(crate) fn is_uncounted() -> bool {
    UNCOUNTED.get()
}

fn decode(word: u64) -> Option<[u8; 4]> {
    (word != 0).then(|| (word as u32).to_ne_bytes())
}
