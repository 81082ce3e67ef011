//! The bindings of `lowtide._native.audit`: a dispatch mode that hands every op to the
//! `lowtide-audit` crate.

mod auditor;
mod batches;
mod bench;
mod compiled;
mod derivatives;
mod finding;
mod functions;
mod parsed;
mod regions;
mod scratch;
mod tensor;
mod tools;

pub use auditor::replay;

#[pyo3::pymodule(submodule, name = "audit")]
pub mod exports {
    #[pymodule_export]
    use super::auditor::Auditor;
    #[pymodule_export]
    use super::finding::Finding;
    #[pymodule_export]
    use super::functions::effects;
    #[pymodule_export]
    use super::regions::Region;
    #[pymodule_export]
    use super::tools::bind;
}
