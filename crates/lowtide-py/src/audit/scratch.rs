//! One host buffer that holds each op's large copies in turn. Fresh memory would cost more in page
//! faults than the copying does.

use lowtide_audit::{Spec, View};
use pyo3::prelude::*;

use super::held::Held;
use super::tools::use_tool;

/// The system's allocator reuses smaller blocks well enough.
const SMALLEST_BYTES: usize = 64 << 10;
const ALIGNMENT: usize = 64;

/// It grows to what the largest op needs. Use it only where modes cannot see.
#[derive(Default)]
pub struct Scratch {
    storage: Option<Py<PyAny>>,
    capacity: usize,
    used: usize,
}

/// What a tensor takes of the buffer; 0 if it is to live elsewhere.
fn share(spec: &Spec) -> usize {
    let bytes = spec.offset * spec.dtype.width() + spec.span_bytes();
    let suits = spec.device.is_none() && bytes >= SMALLEST_BYTES;
    if suits { bytes.next_multiple_of(ALIGNMENT) } else { 0 }
}

impl Scratch {
    /// Makes room for these tensors. Those that it held before must no longer be in use.
    pub fn reset<'a>(
        &mut self,
        py: Python<'_>,
        specs: impl Iterator<Item = &'a Spec>,
    ) -> PyResult<()> {
        let needed = specs.map(share).sum();
        if needed > self.capacity {
            *self = Scratch::default();
            self.storage = Some(use_tool(py, |it| &it.host_storage, (needed,))?.unbind());
            self.capacity = needed;
        }
        self.used = 0;
        Ok(())
    }

    /// As [`Held::new`], in the buffer if that suits it.
    pub fn hold<'py>(
        &mut self,
        py: Python<'py>,
        spec: Spec,
        source: View<'_>,
    ) -> PyResult<Held<'py>> {
        let (start, end) = (self.used, self.used + share(&spec));
        match &self.storage {
            Some(storage) if start < end && end <= self.capacity => {
                self.used = end;
                let part = crate::tensors::slice_of(py, start..end)?;
                Held::on(storage.bind(py).get_item(part)?, spec, source)
            }
            _ => Held::new(py, spec, source),
        }
    }
}
