//! Every fact about PyTorch's ops and derivative formulas: what they write, whether they repeat,
//! what they allocate and what they cost. Takes names and shapes, and never sees a tensor.

pub mod calls;
mod compiled;
mod costs;
mod derivatives;
mod rules;
mod shapes;

pub use compiled::CompiledGraph;
pub use costs::{Hardware, OpShapes, Speeds};
pub use derivatives::{Derivative, Gradient};
pub use rules::{Argument, Kernels, OpClass, Replay, Rule, Schema, Values};
pub use shapes::TensorShape;
