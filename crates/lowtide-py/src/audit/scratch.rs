//! One host buffer that holds each op's large copies in turn. Fresh memory would cost more in page
//! faults than the copying does.

use lowtide_audit::{Spec, Tensor};
use pyo3::prelude::*;

use super::tensor::PyTensor;
use super::tools::use_tool;

/// The system's allocator reuses smaller blocks well enough.
const SMALLEST_BYTES: usize = 64 << 10;
const ALIGNMENT: usize = 64;

/// It grows to what the largest op needs. Use it only where modes cannot see.
#[derive(Default)]
pub struct Scratch {
    storage: Option<Py<PyAny>>,
    capacity: usize,
}

/// What a tensor takes of the buffer; 0 if it is to live elsewhere.
fn share(spec: &Spec) -> usize {
    let bytes = spec.offset * spec.dtype.width() + spec.span_bytes();
    let suits = spec.device.is_none() && bytes >= SMALLEST_BYTES;
    if suits { bytes.next_multiple_of(ALIGNMENT) } else { 0 }
}

impl Scratch {
    /// Copies each tensor into the layout beside it. Earlier copies must no longer be in use.
    pub fn copy<'py>(
        &mut self,
        py: Python<'py>,
        wanted: Vec<(&PyTensor<'py>, Spec)>,
    ) -> PyResult<Vec<PyTensor<'py>>> {
        let needed = wanted.iter().map(|(_, spec)| share(spec)).sum();
        if needed > self.capacity {
            *self = Scratch::default();
            self.storage = Some(use_tool(py, |it| &it.host_storage, (needed,))?.unbind());
            self.capacity = needed;
        }
        let mut used = 0;
        let copy = |(source, spec): (&PyTensor<'py>, Spec)| {
            let start = used;
            used += share(&spec);
            source.read(|values| match &self.storage {
                Some(storage) if start < used => {
                    let part = crate::tensors::slice_of(py, start..used)?;
                    PyTensor::on(storage.bind(py).get_item(part)?, spec, values)
                }
                _ => PyTensor::new(py, spec, values),
            })?
        };
        wanted.into_iter().map(copy).collect()
    }
}
