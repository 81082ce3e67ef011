//! What offloading needs from a tensor library.
//!
//! A storage that is *away* has its bytes in a tier, and is still resident as far as the tape
//! knows: whatever reads it there gets the right bytes, slowly.

use lowtide_offload::Link;
use lowtide_text::{Obstacle, Offloaded};
use lowtide_units::Bytes;

use crate::backend::{Backend, Done};

/// A storage that is away.
#[derive(Clone, Copy, Debug)]
pub struct Away {
    /// Tells it from any other, ever.
    pub block: u64,
    /// Its size.
    pub bytes: Bytes,
}

/// What has left the device at one go.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moved {
    /// All of it.
    pub bytes: Bytes,
    /// The gradients among it.
    pub gradients: Bytes,
    /// What autograd had saved.
    pub saved: Bytes,
}

/// Which of the storages that are not on the tape may leave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope {
    /// Only those that the step has made.
    pub spares_old: bool,
    /// Also what autograd has saved while nothing was recorded.
    pub takes_saved: bool,
}

/// The tiers of one budget on one device.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    /// What the process has in them.
    pub held: Offloaded,
    /// What more they may take, as far as the user has said.
    pub room: Bytes,
    /// The way there.
    pub link: Link,
    /// The user has named a tier, so it may be used for speed too.
    pub is_elective: bool,
    /// Ops read a copy on the device. On the CPU they read the tier itself.
    pub copies: bool,
    /// [`Mover::move_out`] has host memory to move to.
    pub moves_in_place: bool,
}

/// Moves storages to a tier and back. Each transfer is checksummed.
pub trait Mover<B: Backend + ?Sized> {
    /// See [`Standing`].
    fn standing(&self) -> Standing;

    /// Why something had to stay, since the last call.
    fn take_obstacle(&mut self) -> Option<Obstacle>;

    /// Moves state, gradients and weights until `bytes` have left. `None` if it is not safe to move
    /// any at this moment.
    fn move_out(&mut self, bytes: Bytes, scope: Scope) -> Done<Option<Moved>, B>;

    /// Brings back at most so many bytes of them, and returns how many.
    fn move_back(&mut self, bytes: Bytes) -> Done<Bytes, B>;

    /// Starts to move a storage that only the tape holds. Returns its place, if there was room.
    fn send(&mut self, buffer: &B::Buffer) -> Done<Option<Away>, B>;

    /// Has kernels wait for the oldest storage that is being sent, and frees its memory.
    fn finish_send(&mut self) -> Done<(), B>;

    /// Where `buffer` is, if it is away.
    fn find(&mut self, buffer: &B::Buffer) -> Done<Option<Away>, B>;

    /// Whether a storage that has been found or sent is there now.
    fn is_away(&self, block: u64) -> bool;

    /// Starts to copy it to the device. False if there is no memory for that.
    fn start_copy(&mut self, block: u64) -> Done<bool, B>;

    /// Lets go of its copy.
    fn drop_copy(&mut self, block: u64) -> Done<(), B>;

    /// Has the next replay read the copy in place of `buffer`.
    fn lend_copy(&mut self, buffer: &B::Buffer, block: u64) -> Done<(), B>;

    /// Makes the copy the storage's own memory, for good.
    fn adopt_copy(&mut self, buffer: &B::Buffer, block: u64) -> Done<(), B>;

    /// Checksums the tier's side of each storage that has been copied only once, unless it
    /// `will_be_copied` again.
    fn confirm(&mut self, will_be_copied: &dyn Fn(u64) -> bool) -> Done<(), B>;

    /// Waits for the comparisons so far, and raises if one failed. If it `is_final`, storages may
    /// be written from now on, so their checksums are forgotten.
    fn settle(&mut self, is_final: bool) -> Done<(), B>;
}
