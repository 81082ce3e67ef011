//! Turns an op's Python arguments into a [`Call`] and back, and lists its outputs.

use std::sync::Arc;

use lowtide_audit::kernel::{Arg, Call, Live};
use lowtide_ops::AuditRule;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use super::tensor::PyTensor;
use super::tools::{dtype_object, dtype_of, tools};
use crate::dispatch::Invocation;
use crate::operators::Operator;
use crate::tensors::is_tensor;
use crate::torch::bindings;

/// An operator, with the audit's rule for it.
#[derive(Clone)]
pub struct Op {
    pub operator: Arc<Operator>,
    pub rule: Arc<AuditRule>,
}

/// One call of an op.
pub struct Parsed<'py> {
    pub op: Op,
    pub call: Call,
    /// Each distinct tensor argument that can be read.
    pub operands: Vec<PyTensor<'py>>,
    /// Some tensor argument cannot.
    pub has_opaque: bool,
    /// What [`Arg::Other`] indexes.
    others: Vec<Bound<'py, PyAny>>,
}

/// A [`Parsed`] without its tensors, from which the op can be run on others later.
pub struct Recipe(Op, Call, Vec<Py<PyAny>>);

impl Recipe {
    pub fn bind<'py>(&self, py: Python<'py>) -> Parsed<'py> {
        let others = self.2.iter().map(|it| it.bind(py).clone()).collect();
        let (op, call) = (self.0.clone(), self.1.clone());
        Parsed { op, call, operands: Vec::new(), has_opaque: false, others }
    }
}

impl<'py> Parsed<'py> {
    pub fn recipe(&self) -> Recipe {
        let others = self.others.iter().map(|it| it.clone().unbind()).collect();
        Recipe(self.op.clone(), self.call.clone(), others)
    }

    pub fn new(op: &Op, invocation: &Invocation<'_, 'py>) -> PyResult<Parsed<'py>> {
        let positional = invocation.args.len();
        let (rule, args, written) = (op.rule.clone(), Vec::new(), Vec::new());
        let call = Call { rule, args, positional, written, is_decomposed: false };
        let mut this = Parsed {
            op: op.clone(),
            call,
            operands: Vec::new(),
            has_opaque: false,
            others: Vec::new(),
        };
        for (parameter, value) in invocation.args.iter().enumerate() {
            this.push(Some(parameter), &value)?;
        }
        for (name, value) in invocation.kwargs.into_iter().flatten() {
            let name = name.cast::<PyString>()?.to_str()?;
            this.push(op.rule.parameters.iter().position(|own| own == name), &value)?;
        }
        Ok(this)
    }

    fn push(&mut self, parameter: Option<usize>, value: &Bound<'py, PyAny>) -> PyResult<()> {
        let writes = &self.op.operator.rule.writes;
        // Higher-order ops have no schema.
        match parameter.and_then(|parameter| Some((parameter, *writes.get(parameter)?))) {
            Some((parameter, is_written)) => {
                let arg = self.parse(value, is_written)?;
                self.call.args.push((parameter, arg));
            }
            None => self.has_opaque = true,
        }
        Ok(())
    }

    fn parse(&mut self, value: &Bound<'py, PyAny>, is_written: bool) -> PyResult<Arg> {
        let py = value.py();
        if value.is_none() {
            return Ok(Arg::None);
        } else if value.is_exact_instance_of::<PyBool>() {
            return value.extract().map(Arg::Bool);
        } else if value.is_exact_instance_of::<PyFloat>() {
            return value.extract().map(Arg::Float);
        } else if value.is_exact_instance_of::<PyInt>()
            && let Ok(number) = value.extract()
        {
            return Ok(Arg::Int(number));
        } else if is_tensor(bindings(py)?, value)? {
            if let Some(operand) = self.operand(value)? {
                if is_written && !self.call.written.contains(&operand) {
                    self.call.written.push(operand);
                }
                return Ok(Arg::Tensor(operand));
            }
            self.has_opaque = true;
        } else if is_sequence(value) {
            let items = value.try_iter()?.map(|item| self.parse(&item?, is_written));
            return items.collect::<PyResult<_>>().map(Arg::List);
        } else if let Some(dtype) = dtype_of(value)? {
            return Ok(Arg::Dtype(dtype));
        } else if value.get_type().is(&tools(py)?.device_type) {
            return Ok(Arg::Device(value.str()?.to_str()?.into()));
        }
        self.others.push(value.clone());
        Ok(Arg::Other(self.others.len() - 1, source_of(value)?.into()))
    }

    fn operand(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<usize>> {
        if let Some(known) = self.operands.iter().position(|operand| operand.tensor.is(tensor)) {
            return Ok(Some(known));
        }
        Ok(PyTensor::of(tensor)?.map(|held| {
            self.operands.push(held);
            self.operands.len() - 1
        }))
    }

    /// Calls `function` as `call` says, on `operands`.
    pub fn invoke(
        &self,
        function: &Bound<'py, PyAny>,
        call: &Call,
        operands: &[PyTensor<'py>],
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = function.py();
        let (mut positional, keywords) = (Vec::new(), PyDict::new(py));
        for (index, (parameter, arg)) in call.args.iter().enumerate() {
            let value = self.build(py, arg, operands)?;
            if index < call.positional {
                positional.push(value);
            } else {
                keywords.set_item(&call.rule.parameters[*parameter], value)?;
            }
        }
        function.call(PyTuple::new(py, positional)?, Some(&keywords))
    }

    fn build(
        &self,
        py: Python<'py>,
        arg: &Arg,
        operands: &[PyTensor<'py>],
    ) -> PyResult<Bound<'py, PyAny>> {
        match arg {
            Arg::None => Ok(py.None().into_bound(py)),
            Arg::Bool(value) => value.into_bound_py_any(py),
            Arg::Int(value) => value.into_bound_py_any(py),
            Arg::Float(value) => value.into_bound_py_any(py),
            Arg::Tensor(operand) => Ok(operands[*operand].tensor.clone()),
            Arg::List(items) => {
                let items = items.iter().map(|item| self.build(py, item, operands));
                items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
            }
            Arg::Dtype(dtype) => dtype_object(py, *dtype).cloned(),
            Arg::Device(name) => tools(py)?.device_type.bind(py).call1((&**name,)),
            Arg::Other(index, _) => Ok(self.others[*index].clone()),
        }
    }

    /// The outputs of a run on `operands`, scratch included. `None` if one cannot be read.
    pub fn outputs(
        &self,
        result: &Bound<'py, PyAny>,
        operands: &[PyTensor<'py>],
    ) -> PyResult<Option<Live<PyTensor<'py>>>> {
        let torch = bindings(result.py())?;
        let written: Vec<_> = self.call.written.iter().map(|&it| &operands[it].tensor).collect();
        let mut items = Vec::new();
        flatten(result, &mut items)?;
        let returned =
            items.iter().map(|item| Some(item).filter(|it| !written.iter().any(|own| own.is(it))));
        let mut outputs = Vec::new();
        for item in returned.chain(written.iter().copied().map(Some)) {
            match item {
                Some(item) if is_tensor(torch, item)? => match PyTensor::of(item)? {
                    None => return Ok(None),
                    held => outputs.push(held),
                },
                _ => outputs.push(None),
            }
        }
        Ok(Some(outputs))
    }
}

fn is_sequence(value: &Bound<'_, PyAny>) -> bool {
    value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>()
}

/// How Python would write a constant. Other objects' `repr` may run users' code, or hold an address.
fn source_of(value: &Bound<'_, PyAny>) -> PyResult<String> {
    let name = value.get_type().name()?.to_string();
    let is_literal = value.is_instance_of::<PyString>()
        || value.is_instance_of::<PyComplex>()
        || ["int", "dtype", "layout", "memory_format"].contains(&name.as_str());
    Ok(if is_literal { value.repr()?.to_string() } else { name })
}

fn flatten<'py>(result: &Bound<'py, PyAny>, items: &mut Vec<Bound<'py, PyAny>>) -> PyResult<()> {
    if is_sequence(result) {
        return result.try_iter()?.try_for_each(|item| flatten(&item?, items));
    }
    items.push(result.clone());
    Ok(())
}

/// `result` with `old` replaced by `new`.
pub fn substitute<'py>(
    result: Bound<'py, PyAny>,
    old: &Bound<'py, PyAny>,
    new: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    if !is_sequence(&result) {
        return Ok(if result.is(old) { new.clone() } else { result });
    }
    let items = result.try_iter()?.map(|item| substitute(item?, old, new));
    let items = PyList::new(result.py(), items.collect::<PyResult<Vec<_>>>()?)?;
    Ok(if result.is_instance_of::<PyList>() {
        items.into_any()
    } else {
        items.to_tuple().into_any()
    })
}
