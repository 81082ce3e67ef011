//! Rounds matrices to FP8 and back.
//!
//! An element stands for its *code's* value times a *scale*. The scale is shared by the whole
//! matrix, a row or a column, and puts their largest magnitude on the format's largest value. If
//! that magnitude is infinite or NaN then so is the scale, and all who share it come back as NaN.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod float;
mod format;
mod kernels;
mod matrix;
pub mod reference;
mod threads;

pub use float::{Bf16, Element, F16, Storage};
pub use format::Format;
pub use matrix::{Matrix, Rounding, Scaling, ShapeError, dequantize, quantize};
pub use threads::{Team, Threads};
