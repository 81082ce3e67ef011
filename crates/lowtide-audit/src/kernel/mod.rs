//! Is an op's result right?
//!
//! [`screen`] compares it with the float64 reference in one pass, under a tolerance that knows only
//! dtypes and sizes. The few results that fail go to a [`Trial`], which measures the op's
//! conditioning on these very inputs. A result that is still wrong is [investigated](investigate).
//! One that passes is also held against the op's [`decomposition`], once a step for each shape.

mod blank;
mod case;
mod check;
mod decomposition;
mod investigate;
mod nearest;
mod screen;
mod script;
mod shrink;
mod tolerance;
mod trial;

pub(crate) use blank::{holds_blanks, mark_unwritten};
pub use case::{Arg, Call, Case, Lab, Outputs, Venue};
pub use check::{Bench, Brief, Context, Copies, Live, Outcome, check, to_arrays};
pub(crate) use decomposition::LARGEST_WHOLE;
pub use investigate::{Fault, investigate};
pub(crate) use nearest::undecided;
pub use screen::screen;
pub use script::Reproduction;
pub(crate) use shrink::sample;
pub use tolerance::Tolerance;
pub use trial::{Mismatch, Trial};
pub(crate) use trial::{gap, typical};
