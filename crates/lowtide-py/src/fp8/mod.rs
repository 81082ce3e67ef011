//! The bindings of `lowtide._native.fp8`.

mod conversion;
mod host;
mod rules;

#[pyo3::pymodule(submodule, name = "fp8")]
pub mod exports {
    #[pymodule_export]
    use super::conversion::{Conversion, select};
    #[pymodule_export]
    use super::host::{dequantize, quantize};
    #[pymodule_export]
    use super::rules::{PyEngine, Scheme, padded, suits_scaled_matmul};
}
