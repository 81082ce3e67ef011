//! Every fact about PyTorch's ops and derivative formulas: what they write, whether they repeat,
//! what they allocate and what they cost. Takes names and shapes, and never sees a tensor.

mod audit;
pub mod calls;
mod class;
mod compiled;
mod costs;
pub mod cuda;
pub mod custom;
mod derivatives;
pub mod rows;
mod rules;
mod shapes;
mod tables;

pub use audit::{AuditRule, Domain, Family, Role, only_moves};
pub use class::OpClass;
pub use compiled::CompiledGraph;
pub use costs::{Hardware, OpShapes, Speeds};
pub use derivatives::{Derivative, Gradient};
pub use rules::{Argument, Kernels, Replay, Rule, Schema, Values};
pub use shapes::TensorShape;
