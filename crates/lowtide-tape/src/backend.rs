//! What the tape needs from a tensor library.

use std::any::Any;

use lowtide_plan::{Form, OpId, Position};
use lowtide_text::{OpSite, ReplayCause};
use lowtide_units::{Bytes, Nanos};

use crate::mover::Mover;

/// Identifies a storage for as long as the tape holds a buffer for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StorageKey(pub usize);

/// A recorded op. Ids are used again, so its position tells it from earlier ones.
pub type OpRun = (OpId, Position);

/// Where an op was called, as numbers that the backend can turn into text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Site {
    /// The operator.
    pub op: u32,
    /// The user's source line.
    pub line: u32,
    /// The innermost running module; 0 for none.
    pub module: u32,
    /// That module's class.
    pub class: u32,
}

impl Site {
    /// The same code in any layer.
    pub fn in_any_layer(self) -> Site {
        Site { module: 0, ..self }
    }
}

/// How to store a buffer in another [`Form`], and to get it back.
pub struct Codec<Call> {
    /// Takes the buffer and makes the form. It makes no bits if there is a third value.
    pub store: Call,
    /// Takes the form and makes the buffer.
    pub load: Call,
    /// The size of the form.
    pub bytes: Bytes,
    /// What either call takes.
    pub cost: Nanos,
    /// Both calls are lowtide's own code, and are sure to bring back every byte. So a checksum of
    /// the form can stand for one of the buffer.
    pub is_proven: bool,
}

/// A reference to a storage that the tape did not make.
pub struct Borrowed<Buffer> {
    /// The storage itself.
    pub buffer: Buffer,
    /// Autograd tracks the tensor, so writing to it before backward is rarely legal anyway.
    pub needs_grad: bool,
    /// It is a parameter, perhaps a frozen one.
    pub is_weight: bool,
    /// Another library can write to this memory at any time.
    pub volatile: bool,
}

/// The outcome of comparing a buffer with a checksum.
pub enum Comparison<Pending> {
    /// The bytes are the same.
    Same,
    /// They are not.
    Different,
    /// The device has not said yet; see [`Backend::first_mismatch`].
    Later(Pending),
}

/// A tensor library. Whatever holds tensor data is a `Buffer`, so the library's meters see it.
pub trait Backend {
    /// A tensor that an op is about to read.
    type Tensor;
    /// A counted reference to a storage.
    type Buffer;
    /// An op with everything needed to run it again, except its input storages.
    type Call;
    /// A digest of a buffer's bytes.
    type Checksum;
    /// A comparison that an asynchronous device has yet to finish.
    type Pending;
    /// The library's own errors.
    type Error;

    /// Takes a reference to the storage of a tensor that the tape did not make.
    fn borrow(&mut self, tensor: &Self::Tensor) -> Result<Borrowed<Self::Buffer>, Self::Error>;

    /// Whether `buffer` is the only reference to its storage. Called very often.
    fn is_private(&mut self, buffer: &Self::Buffer) -> bool;

    /// Whether the storage is known to have changed since `buffer` was taken.
    fn changed(&mut self, buffer: &Self::Buffer) -> Result<Option<ReplayCause>, Self::Error>;

    /// The user's code is about to read `buffer`, or to write it. Work may still be queued on it
    /// when the tape lets go, which can be long before a plain step would.
    fn note_use(&mut self, buffer: &Self::Buffer, writes: bool) -> Result<(), Self::Error>;

    /// Whether work on the device of `buffer` is being captured into a graph, and not run.
    fn is_capturing(&mut self, buffer: &Self::Buffer) -> Result<bool, Self::Error>;

    /// A new storage with the same bytes and alignment.
    fn copy(&mut self, buffer: &Self::Buffer) -> Result<Self::Buffer, Self::Error>;

    /// Runs `call` again, and returns the storages that it made, in the order recorded. The list
    /// stops short at a storage whose size has changed.
    fn run(
        &mut self,
        call: &Self::Call,
        inputs: &[&Self::Buffer],
    ) -> Result<Vec<Self::Buffer>, Self::Error>;

    /// Like [`Backend::run`], but what the call leaves unwritten differs from any earlier run's.
    /// `None` if it does something that need not repeat, or fails for any cause but a lack of memory.
    fn rehearse(
        &mut self,
        call: &Self::Call,
        inputs: &[&Self::Buffer],
    ) -> Result<Option<Vec<Self::Buffer>>, Self::Error>;

    /// Fills a buffer with bytes that no earlier run has left anywhere.
    fn scramble(&mut self, buffer: &Self::Buffer) -> Result<(), Self::Error>;

    /// How to store `buffer` in `form`, if its type and its device allow that.
    fn codec(&mut self, buffer: &Self::Buffer, form: Form) -> Option<Codec<Self::Call>>;

    /// The key under which later ops will present this storage.
    fn key(&self, buffer: &Self::Buffer) -> StorageKey;

    /// Digests a buffer.
    fn checksum(&mut self, buffer: &Self::Buffer) -> Result<Self::Checksum, Self::Error>;

    /// Compares a buffer with an earlier digest, without waiting for the device.
    fn verify(
        &mut self,
        buffer: &Self::Buffer,
        expected: &Self::Checksum,
    ) -> Result<Comparison<Self::Pending>, Self::Error>;

    /// Waits once for all `pending` comparisons, and returns the first that failed.
    fn first_mismatch(&mut self, pending: &[Self::Pending]) -> Result<Option<usize>, Self::Error>;

    /// Present while a step is open that may offload.
    fn mover(&mut self) -> Option<&mut dyn Mover<Self>> {
        None
    }

    /// For a profile: the op that has just run is now on the tape.
    fn note_recorded(&mut self, _op: OpRun) {}

    /// For a profile: the first of `ops` runs again until the result is dropped. Each of the
    /// others made the input of the one before, which for a form leads to the user's own op.
    fn watch_replay(&mut self, _ops: impl Iterator<Item = OpRun>) -> Option<Box<dyn Any>> {
        None
    }

    /// Puts a site into words.
    fn describe(&self, site: Site) -> OpSite;

    /// The name of [`Site::module`].
    fn module_name(&self, module: u32) -> Option<String>;
}

/// The result of work that only the backend can fail.
pub type Done<T, B> = Result<T, <B as Backend>::Error>;
