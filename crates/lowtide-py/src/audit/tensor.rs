//! A live tensor whose bytes an audit reads and writes.
#![allow(unsafe_code)]

use std::ops::Range;

use lowtide_audit::{IsAlive, Spec, Tensor, View, ViewMut};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyWeakrefMethods, PyWeakrefReference};

use super::tools::{dtype_object, dtype_of, tools, uncounted, use_tool};
use crate::tensors::{bytes_of, is_plain_type, storage_of};
use crate::torch::bindings;

/// An ordinary strided tensor. Make one only where modes cannot see.
#[derive(Clone)]
pub struct PyTensor<'py> {
    pub tensor: Bound<'py, PyAny>,
    storage: Bound<'py, PyAny>,
    pub spec: Spec,
}

impl<'py> PyTensor<'py> {
    /// `None` for a tensor that its storage and strides do not describe, or of another dtype.
    pub fn of(tensor: &Bound<'py, PyAny>) -> PyResult<Option<PyTensor<'py>>> {
        let py = tensor.py();
        let torch = bindings(py)?;
        if is_plain_type(torch, tensor) {
            return PyTensor::describe(tensor);
        }
        let handler = tensor.get_type().getattr(intern!(py, "__torch_dispatch__"))?;
        // A subclass may answer questions with code of its own.
        torch.unseen(py, || {
            if handler.is(&torch.no_dispatch) { PyTensor::describe(tensor) } else { Ok(None) }
        })
    }

    fn describe(tensor: &Bound<'py, PyAny>) -> PyResult<Option<PyTensor<'py>>> {
        let py = tensor.py();
        let asks = |name| tensor.call_method0(name)?.is_truthy();
        let is_ordinary = tensor.getattr(intern!(py, "layout"))?.is(&tools(py)?.strided)
            && !tensor.getattr(intern!(py, "is_nested"))?.is_truthy()?
            && !asks(intern!(py, "_is_zerotensor"))?;
        let dtype = dtype_of(&tensor.getattr(intern!(py, "dtype"))?)?;
        let (true, Some(dtype), Ok(storage)) = (is_ordinary, dtype, storage_of(tensor)) else {
            return Ok(None);
        };
        let mut device = None;
        if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            let name: Option<String> = use_tool(py, |it| &it.device_name, (tensor,))?.extract()?;
            let Some(name) = name else { return Ok(None) };
            device = Some(name.into());
        }
        let spec = Spec {
            dtype,
            sizes: tensor.getattr(intern!(py, "shape"))?.extract()?,
            strides: tensor.call_method0(intern!(py, "stride"))?.extract()?,
            offset: tensor.call_method0(intern!(py, "storage_offset"))?.extract()?,
            device,
            is_conj: asks(intern!(py, "is_conj"))?,
            is_neg: asks(intern!(py, "is_neg"))?,
        };
        let held = PyTensor { tensor: tensor.clone(), storage, spec };
        Ok((held.extent().end as u64 <= bytes_of(&held.storage)?).then_some(held))
    }

    /// A new tensor that `spec` describes, with the values of `source`.
    pub fn new(py: Python<'py>, spec: Spec, source: View<'_>) -> PyResult<PyTensor<'py>> {
        if spec.offset > 0 {
            let whole = allocate(py, &spec, &[spec.offset + spec.span()], &[1])?;
            return PyTensor::on(storage_of(&whole)?, spec, source);
        }
        PyTensor::filled(allocate(py, &spec, &spec.sizes, &spec.strides)?, spec, source)
    }

    /// The same, on a storage that nothing else is using.
    pub fn on(storage: Bound<'py, PyAny>, spec: Spec, source: View<'_>) -> PyResult<PyTensor<'py>> {
        let py = storage.py();
        let tensor = allocate(py, &spec, &[0], &[1])?;
        tensor.call_method1(
            intern!(py, "set_"),
            (storage, spec.offset, &spec.sizes, &spec.strides),
        )?;
        PyTensor::filled(tensor, spec, source)
    }

    fn filled(tensor: Bound<'py, PyAny>, spec: Spec, source: View<'_>) -> PyResult<PyTensor<'py>> {
        let py = tensor.py();
        let torch = bindings(py)?;
        for (is_set, set) in [(spec.is_conj, &torch.set_conj), (spec.is_neg, &torch.set_neg)] {
            if is_set {
                set.call1(py, (&tensor, true))?;
            }
        }
        let held = PyTensor { storage: storage_of(&tensor)?, tensor, spec };
        held.write(source)?;
        Ok(held)
    }

    /// Its bytes within the storage, gaps included.
    fn extent(&self) -> Range<usize> {
        let start = self.spec.offset * self.spec.dtype.width();
        if self.spec.span() == 0 { 0..0 } else { start..start + self.spec.span_bytes() }
    }

    /// A host storage that holds its bytes, and where they begin in memory.
    fn on_host(&self) -> PyResult<(Bound<'py, PyAny>, *mut u8)> {
        let (py, Range { start, end }) = (self.tensor.py(), self.extent());
        let (storage, skip) = match self.spec.device {
            Some(_) => {
                (uncounted(|| use_tool(py, |it| &it.download, (&self.storage, start, end)))?, 0)
            }
            None => (self.storage.clone(), start),
        };
        let address: usize =
            bindings(py)?.storage_address.bind(py).call1((&storage,))?.extract()?;
        if address == 0 || bytes_of(&storage)? < (skip + end - start) as u64 {
            return Err(PyRuntimeError::new_err("the tensor's memory has been freed"));
        }
        Ok((storage, (address + skip) as *mut u8))
    }
}

impl Tensor for PyTensor<'_> {
    type Error = PyErr;

    fn spec(&self) -> &Spec {
        &self.spec
    }

    /// A storage's Python object lives as long as the storage.
    fn storage_id(&self) -> usize {
        self.storage.as_ptr() as usize
    }

    fn weak_storage(&self) -> PyResult<IsAlive> {
        let reference = PyWeakrefReference::new(&self.storage)?.unbind();
        Ok(Box::new(move || Python::attach(|py| reference.bind(py).upgrade().is_some())))
    }

    fn read<T>(&self, work: impl FnOnce(View<'_>) -> T) -> PyResult<T> {
        let Self { spec, .. } = self;
        if spec.span() == 0 {
            return Ok(work(View { spec, bytes: &[] }));
        }
        let (_storage, address) = self.on_host()?;
        // SAFETY: `on_host` checked that the storage, which is kept alive, has these bytes.
        let bytes = unsafe { std::slice::from_raw_parts(address, spec.span_bytes()) };
        Ok(work(View { spec, bytes }))
    }

    fn write(&self, source: View<'_>) -> PyResult<()> {
        let Self { spec, .. } = self;
        if spec.span() == 0 {
            return Ok(());
        }
        let (storage, address) = self.on_host()?;
        // SAFETY: as in `read`. The tensor is new, or its op is writing to it, so no other thread
        // may be using it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(address, spec.span_bytes()) };
        ViewMut { spec, bytes }.copy_from(source);
        if spec.device.is_some() {
            let place = (&self.storage, self.extent().start, storage);
            uncounted(|| use_tool(self.tensor.py(), |it| &it.upload, place))?;
        }
        Ok(())
    }

    fn fill(&self, byte: u8) -> PyResult<()> {
        use_tool(self.tensor.py(), |it| &it.fill, (&self.storage, byte)).map(drop)
    }

    fn needs_grad(&self) -> PyResult<bool> {
        let (py, torch) = (self.tensor.py(), bindings(self.tensor.py())?);
        let ask = || self.tensor.getattr(intern!(py, "requires_grad"))?.is_truthy();
        if is_plain_type(torch, &self.tensor) { ask() } else { torch.unseen(py, ask) }
    }

    fn is_parameter(&self) -> PyResult<bool> {
        let py = self.tensor.py();
        self.tensor.get_type().is_subclass(bindings(py)?.parameter_type.bind(py))
    }
}

/// An uninitialised tensor with the dtype and device of `spec`.
fn allocate<'py>(
    py: Python<'py>,
    spec: &Spec,
    sizes: &[usize],
    strides: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    let options = PyDict::new(py);
    options.set_item(intern!(py, "dtype"), dtype_object(py, spec.dtype)?)?;
    options.set_item(intern!(py, "device"), spec.device.as_deref().unwrap_or("cpu"))?;
    tools(py)?.empty_strided.bind(py).call((sizes, strides), Some(&options))
}
