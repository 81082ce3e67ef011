//! Quantities that must not be taken for one another.

use std::fmt;
use std::hash::{Hash, Hasher};

use bytesize::ByteSize;
use derive_more::{Add, AddAssign, Div, Mul, Sub, SubAssign, Sum};
use rustc_hash::FxHasher;

macro_rules! quantity {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Add, AddAssign, Sub, SubAssign, Mul, Div, Sum)]
        pub struct $name(pub u64);

        impl $name {
            /// Nothing.
            pub const ZERO: $name = $name(0);
            /// More than can ever be reached.
            pub const MAX: $name = $name(u64::MAX);

            /// By how much it exceeds `other`, or zero.
            pub fn above(self, other: $name) -> $name {
                $name(self.0.saturating_sub(other.0))
            }

            /// The distance to `other`, in either direction.
            pub fn abs_diff(self, other: $name) -> $name {
                $name(self.0.abs_diff(other.0))
            }

            /// The sum, or [`Self::MAX`].
            pub fn saturating_add(self, other: $name) -> $name {
                $name(self.0.saturating_add(other.0))
            }

            /// The product, or [`Self::MAX`].
            pub fn saturating_mul(self, factor: u64) -> $name {
                $name(self.0.saturating_mul(factor))
            }

            /// Its ratio to `whole`, or to 1 if that is zero.
            pub fn share_of(self, whole: $name) -> f64 {
                self.0 as f64 / whole.0.max(1) as f64
            }

            /// Raises it to `other`, if that is more.
            pub fn raise_to(&mut self, other: $name) {
                self.0 = self.0.max(other.0);
            }
        }
    };
}

quantity! {
    /// An amount of memory. It shows in binary units, and with `{:#}` as the exact count too.
    Bytes
}

quantity! {
    /// A time in nanoseconds.
    Nanos
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if self.0 >= 1 << 30 { 2 } else { 1 };
        write!(f, "{:.digits$}", ByteSize(self.0).display().iec())?;
        if f.alternate() && self.0 >= 1024 { write!(f, " ({} bytes)", self.0) } else { Ok(()) }
    }
}

/// A quick, unkeyed hash that tells kinds of work apart. A collision costs time, never a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Digest(pub u64);

impl Digest {
    /// The digest of `value`.
    pub fn of(value: impl Hash) -> Digest {
        let mut hasher = FxHasher::default();
        value.hash(&mut hasher);
        Digest(hasher.finish())
    }
}
