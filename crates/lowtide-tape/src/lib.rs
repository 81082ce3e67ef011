//! Records ops, holds saved values in any form, and makes them again. It decides nothing: its owner
//! says what to record, free, store and replay.
//!
//! The [`Tape`] knows nothing of Python or PyTorch: it drives a [`Backend`]. A *value* is the
//! contents of one storage between two writes. Three invariants keep results identical:
//!
//! 1. A saved value is freed only when the tape is its sole owner, and is checksummed then.
//! 2. A replayed value is compared with that checksum, at the latest in [`Tape::settle`].
//! 3. What cannot be made again is a *root*, and is kept for as long as an op may read it.

mod backend;
mod forms;
mod holdings;
mod makers;
mod mover;
mod rehearsal;
mod saved;
mod store;
mod tape;
mod verifier;

pub use backend::{Backend, Borrowed, Codec, Comparison, Done, OpRun, Site, StorageKey};
pub use forms::Forms;
pub use holdings::{Holdings, Share};
pub use makers::{Maker, Makers, Shape, Shaping, Work};
pub use mover::{Away, Moved, Mover, Scope, Standing};
pub use rehearsal::{Rehearsal, has_checksum};
pub use saved::{Handle, HandleId, NodeSaves, Saved};
pub use store::{Change, Origin, Recipe, Store, Turnover};
pub use tape::Tape;
pub use verifier::ReplayError;
