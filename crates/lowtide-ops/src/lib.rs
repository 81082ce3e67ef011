//! Every fact about PyTorch's ops and derivative formulas: what they write, whether they repeat,
//! what they allocate and what they cost. Takes names and shapes, and never sees a tensor.

mod audit;
mod class;
mod compiled;
mod costs;
pub mod cuda;
mod rules;
mod shapes;
mod tables;

pub use audit::{AuditRule, Family, Role};
pub use class::OpClass;
pub use compiled::CompiledGraph;
pub use costs::{Hardware, OpShapes, Speeds};
pub use rules::{Argument, Kernels, Replay, Rule, Schema, Values};
pub use shapes::TensorShape;
