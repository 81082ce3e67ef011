//! Facts about each operator, worked out once.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use lowtide_ops::rows::RowOp;
use lowtide_ops::{Argument, CompiledGraph, Rule, Schema};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::{FxHashMap, FxHasher};

use crate::torch::bindings;

/// Mirrors `lowtide._torch.describe.OpDescription`.
#[derive(FromPyObject)]
struct Description {
    full_name: String,
    namespace: String,
    name: String,
    arguments: Vec<(String, bool, bool)>,
    tags: Vec<String>,
    always_view: bool,
    returns_fresh: bool,
    trusted: bool,
    is_dispatched: bool,
    run: Py<PyAny>,
}

pub struct Operator {
    pub index: u32,
    pub name: String,
    /// A digest of the name, the same on every thread.
    pub signature: u64,
    pub rule: Rule,
    /// What it does with rows, if it may be tiled.
    pub rows: Option<RowOp>,
    /// Its result sizes can be asked of the meta device without running users' code.
    pub is_aten: bool,
    /// It stands for a whole compiled region.
    pub is_compiled: bool,
    /// It comes to the mode through the dispatcher.
    pub is_dispatched: bool,
    pub argument_names: Vec<String>,
    pub run: Py<PyAny>,
    /// Keeps the address by which it is looked up from being used again.
    pub object: Py<PyAny>,
}

impl Operator {
    /// Runs it from inside a dispatch handler.
    pub fn call<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.as_dispatched(args.py(), || self.run.bind(args.py()).call(args, kwargs))
    }

    /// Runs `work`, a call of it from Python, as if that came from the dispatcher.
    pub fn as_dispatched<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        if self.is_aten {
            return bindings(py)?.without_overrides(py, work);
        }
        // Other ops may run Python code, in which overrides do apply and graphs may be built.
        crate::originals::forget_last_op();
        work()
    }
}

/// What keeps a compiled graph from being replayed, if anything does.
#[pyfunction]
pub fn compiled_obstacle(
    listing: &str,
    source: &str,
    devices: Vec<String>,
    trusted: Vec<String>,
    is_rocm: bool,
    is_deterministic: bool,
) -> Option<String> {
    let (devices, trusted) = (&devices, &trusted);
    CompiledGraph { listing, source, devices, trusted, is_rocm, is_deterministic }.obstacle()
}

#[derive(Default)]
pub struct Operators {
    by_address: FxHashMap<usize, Arc<Operator>>,
    by_index: Vec<Arc<Operator>>,
}

impl Operators {
    pub fn get(&mut self, func: &Bound<'_, PyAny>) -> PyResult<Arc<Operator>> {
        if let Some(operator) = self.by_address.get(&(func.as_ptr() as usize)) {
            return Ok(operator.clone());
        }
        let torch = bindings(func.py())?;
        let it: Description = torch.helper(func.py(), &torch.describe_op, (func,))?.extract()?;
        let argument = |(name, mutable, is_out)| Argument { name, mutable, is_out };
        let schema = Schema {
            namespace: it.namespace,
            name: it.name,
            arguments: it.arguments.into_iter().map(argument).collect(),
            tags: it.tags,
            always_view: it.always_view,
            returns_fresh: it.returns_fresh,
            trusted: it.trusted,
        };
        let mut signature = FxHasher::default();
        it.full_name.hash(&mut signature);
        if schema.namespace == "compiled" {
            // They all have one name.
            schema.name.hash(&mut signature);
        }
        let rule = Rule::of(&schema);
        let operator = Arc::new(Operator {
            rows: RowOp::of(&it.full_name, &rule),
            index: self.by_index.len() as u32,
            name: it.full_name,
            signature: signature.finish(),
            rule,
            is_aten: schema.namespace == "aten",
            is_compiled: schema.namespace == "compiled",
            argument_names: schema.arguments.into_iter().map(|argument| argument.name).collect(),
            is_dispatched: it.is_dispatched,
            run: it.run,
            object: func.clone().unbind(),
        });
        self.by_address.insert(func.as_ptr() as usize, operator.clone());
        self.by_index.push(operator.clone());
        Ok(operator)
    }

    pub fn name(&self, index: u32) -> &str {
        self.by_index.get(index as usize).map_or("an unknown op", |operator| &operator.name)
    }
}
