//! Checksums of storages. An accelerator's stay on it, so that taking one does not wait.
//!
//! Even a small storage's digest takes a kilobyte, and a chunked step has very many of them. So
//! they are written to the rows of a *page*, and one more product shrinks the page when it is full.

use std::ops::Range;
use std::sync::{Arc, Weak};

use lowtide_codec::DigestPlan;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::devices::{Device, StreamId};
use crate::tensors::slice_of;
use crate::torch::bindings;

const PAGE_ROWS: u64 = 32;
const ROW_BYTES: u64 = 1 << 10;

/// A tensor of digests, and the stream that computes them.
struct Page {
    /// Holds the rows for as long as more may be written.
    open: std::sync::Mutex<Option<Py<PyAny>>>,
    closed: PyOnceLock<Py<PyAny>>,
    device: Arc<Device>,
    stream: Option<StreamId>,
}

impl Page {
    fn rows(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.open.lock().ok()?.as_ref().map(|rows| rows.clone_ref(py))
    }

    fn close(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        self.closed.get_or_try_init(py, || {
            let torch = bindings(py)?;
            let fold = || torch.helper(py, &torch.close_page, (self.rows(py),));
            let closed = self.device.on_stream(py, self.stream, fold)?;
            self.open.lock().iter_mut().for_each(|rows| **rows = None);
            Ok(closed.unbind())
        })
    }
}

/// The digest of one storage: some bytes of a page, once that is closed.
#[derive(Clone)]
pub struct Digest {
    page: Arc<Page>,
    bytes: Range<u32>,
}

/// The page that each stream is filling, and how many of its rows are taken. A page lives only as
/// long as its digests.
#[derive(Default)]
pub struct Pages(Vec<(Weak<Page>, u64)>);

impl Pages {
    /// Queues the digest of `storage` on the current stream.
    pub fn digest(
        &mut self,
        storage: &Bound<'_, PyAny>,
        bytes: u64,
        device: &Arc<Device>,
    ) -> PyResult<Digest> {
        let (py, torch) = (storage.py(), bindings(storage.py())?);
        let (stream, result) = (device.current_stream(py)?, torch.checksum_result_bytes);
        let page = |open, closed| Arc::new(Page { open, closed, device: device.clone(), stream });
        // Only a digest of one launch can afford a share in the page's two.
        let Some(size) = DigestPlan::small_digest(bytes, result) else {
            let (tensor, closed) =
                (torch.helper(py, &torch.device_checksum, (storage,))?, PyOnceLock::new());
            let bytes = 0..tensor.len()? as u32;
            closed.get_or_init(py, || tensor.unbind());
            return Ok(Digest { page: page(None.into(), closed), bytes });
        };
        let count = size.div_ceil(ROW_BYTES);
        let (page, first) = match self.take_rows(py, device, stream, count)? {
            Some(found) => found,
            None => {
                let shape = (&device.torch_device, PAGE_ROWS, ROW_BYTES);
                let rows = torch.helper(py, &torch.open_page, shape)?.unbind();
                let page = page(Some(rows).into(), PyOnceLock::new());
                self.0.push((Arc::downgrade(&page), count));
                (page, 0)
            }
        };
        torch.helper(py, &torch.device_checksum, (storage, page.rows(py), first * ROW_BYTES))?;
        Ok(Digest { page, bytes: (first * result) as u32..((first + count) * result) as u32 })
    }

    /// The stream's open page and the first of `count` free rows. A page without them is closed.
    fn take_rows(
        &mut self,
        py: Python<'_>,
        device: &Device,
        stream: Option<StreamId>,
        count: u64,
    ) -> PyResult<Option<(Arc<Page>, u64)>> {
        self.0.retain(|(page, _)| page.upgrade().is_some_and(|page| page.closed.get(py).is_none()));
        for (page, taken) in &mut self.0 {
            let is_ours = |page: &Arc<Page>| page.device.tag == device.tag && page.stream == stream;
            let Some(page) = page.upgrade().filter(is_ours) else { continue };
            if *taken + count <= PAGE_ROWS {
                return Ok(Some((page, std::mem::replace(taken, *taken + count))));
            }
            page.close(py)?;
        }
        Ok(None)
    }
}

/// The first pair that differs, found with one wait for the device.
pub fn first_mismatch(py: Python<'_>, pairs: &[[Digest; 2]]) -> PyResult<Option<usize>> {
    let torch = bindings(py)?;
    let tensor = |Digest { page, bytes }: &Digest| {
        page.close(py)?.bind(py).get_item(slice_of(py, bytes.clone())?)
    };
    let tensors = pairs.iter().map(|[found, expected]| Ok((tensor(found)?, tensor(expected)?)));
    let tensors = torch.unseen(py, || tensors.collect::<PyResult<Vec<_>>>())?;
    let mut awaited = Vec::new();
    for Page { device, stream, .. } in pairs.iter().flatten().map(|digest| &*digest.page) {
        if !awaited.contains(&(device.tag, *stream)) {
            awaited.push((device.tag, *stream));
            let current = device.current_stream(py)?;
            let other = stream.filter(|_| *stream != current);
            other.into_iter().try_for_each(|stream| device.wait_for(py, stream))?;
        }
    }
    torch.helper(py, &torch.first_mismatch, (tensors,))?.extract()
}

/// For `bytes` bytes and products that make `result` bytes of each row: the rows and width of each
/// product, the bytes of the tail, and those of the digest.
#[pyfunction]
pub fn digest_plan(bytes: u64, result: u64) -> (Vec<(u64, u64)>, u64, u64) {
    let DigestPlan { folds, tail, bytes } = DigestPlan::new(bytes, result);
    (folds.into_iter().map(|fold| (fold.rows, fold.width)).collect(), tail, bytes)
}
