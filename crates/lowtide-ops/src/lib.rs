//! Every fact about PyTorch's ops and derivative formulas: what they write, whether they repeat,
//! what they allocate and what they cost. Takes names and shapes, and never sees a tensor.

mod compiled;
mod costs;
mod rules;
mod shapes;

pub use compiled::CompiledGraph;
pub use costs::{Hardware, OpShapes, Speeds};
pub use rules::{Argument, Kernels, OpClass, Replay, Rule, Schema, Values};
pub use shapes::TensorShape;
