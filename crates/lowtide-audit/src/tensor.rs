//! A tensor of the running step, as an audit reads and writes it.

use crate::kernel::screen;
use crate::{Array, Spec, View};

/// Tells whether a storage is still there, without keeping it.
pub type IsAlive = Box<dyn Fn() -> bool + Send>;

/// A handle to an ordinary strided tensor.
pub trait Tensor: Clone {
    /// Why it could not be reached.
    type Error;

    /// Its layout.
    fn spec(&self) -> &Spec;

    /// Identifies its storage, for as long as that lives.
    fn storage_id(&self) -> usize;

    /// A weak reference to its storage.
    fn weak_storage(&self) -> Result<IsAlive, Self::Error>;

    /// Lends `work` its values. `work` must not resize or write to this tensor.
    fn read<T>(&self, work: impl FnOnce(View<'_>) -> T) -> Result<T, Self::Error>;

    /// Overwrites its elements with those of `source`, which lives in another storage.
    fn write(&self, source: View<'_>) -> Result<(), Self::Error>;

    /// Sets every byte of its storage.
    fn fill(&self, byte: u8) -> Result<(), Self::Error>;

    /// As `requires_grad`.
    fn needs_grad(&self) -> Result<bool, Self::Error>;

    /// Whether it is an `nn.Parameter`.
    fn is_parameter(&self) -> Result<bool, Self::Error>;

    /// A copy of its values.
    fn to_array(&self) -> Result<Array, Self::Error> {
        self.read(Array::of)
    }

    /// Whether it is within `tolerance` of `reference`, by the one-pass screen.
    fn resembles(&self, reference: &Self, tolerance: f64) -> Result<bool, Self::Error> {
        self.read(|own| reference.read(|other| screen(own, other, tolerance)))?
    }

    /// Whether it lives in the storage of one of `others`.
    fn aliases<'a>(&'a self, others: impl IntoIterator<Item = &'a Self>) -> bool {
        others.into_iter().any(|other| other.storage_id() == self.storage_id())
    }
}

/// The accelerator that some of these tensors are on.
pub fn device_of(tensors: &[impl Tensor]) -> Option<&str> {
    tensors.iter().find_map(|tensor| tensor.spec().device.as_deref())
}
