//! Why a custom op or a custom Function is not run again.

use std::fmt;

/// What one of its calls did. It reads as the rest of "because it".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hazard {
    /// It assigned to a global, a variable or an attribute, or changed a container.
    ChangesState,
    /// It can reach an object of this class, whose changes would not show.
    Reaches(String),
    /// It called this function, or into this module.
    Calls(String),
    /// It wrote to a tensor that could not be put back.
    Writes,
    /// An argument is no tensor, number or text.
    TakesObject,
    /// It drew from two generators.
    DrawsTwice,
    /// Its Triton kernel has atomic operations.
    UsesAtomics,
    /// A second run failed, gave other bytes, or did something that might.
    DoesNotRepeat,
    /// Its code could not be followed.
    IsUnclear,
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Hazard::ChangesState => {
                f.write_str("changes Python state, such as a counter or a list")
            }
            Hazard::Reaches(class) => write!(f, "refers to a {class} that is not an argument"),
            Hazard::Calls(name) => write!(f, "calls {name}"),
            Hazard::Writes => f.write_str("writes to a tensor that outlives it"),
            Hazard::TakesObject => f.write_str("has an argument that is no tensor, number or text"),
            Hazard::DrawsTwice => f.write_str("draws from more than one generator"),
            Hazard::UsesAtomics => f.write_str("launches a kernel with atomic operations"),
            Hazard::DoesNotRepeat => f.write_str("could not be shown to give the same bits twice"),
            Hazard::IsUnclear => f.write_str("runs code that lowtide cannot follow"),
        }
    }
}
