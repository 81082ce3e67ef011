//! Is an op's result right?
//!
//! [`screen`] compares it with the float64 reference in one pass, under a tolerance that knows only
//! dtypes and sizes. The few results that fail go to a [`Trial`], which measures the op's
//! conditioning on these very inputs. A result that is still wrong is [investigated](investigate).

mod blank;
mod case;
mod investigate;
mod screen;
mod script;
mod shrink;
mod tolerance;
mod trial;

pub use blank::{BLANK_BYTE, holds_blanks, unwritten_finding, uses_blanks};
pub use case::{Arg, Call, Case, Lab, Outputs, Venue};
pub use investigate::{Fault, clobber_finding, investigate};
pub use screen::{are_equal, screen};
pub use script::Reproduction;
pub use tolerance::Tolerance;
pub use trial::{Mismatch, Trial, Verdict};
