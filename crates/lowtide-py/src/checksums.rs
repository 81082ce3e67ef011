//! Checksums of storages. An accelerator's stay on it, so that taking one does not wait.

use std::sync::Arc;

use lowtide_codec::DigestPlan;
use pyo3::prelude::*;

use crate::devices::{Device, StreamId};
use crate::torch::bindings;

/// A tensor that `lowtide._torch.storages.checksum` made, and the stream that computes it.
pub struct Digest {
    tensor: Py<PyAny>,
    device: Arc<Device>,
    stream: Option<StreamId>,
}

impl Digest {
    /// Queues it on `stream`, behind whatever last wrote to `storage`.
    pub fn take(
        storage: &Bound<'_, PyAny>,
        device: &Arc<Device>,
        stream: Option<StreamId>,
    ) -> PyResult<Digest> {
        let (py, torch) = (storage.py(), bindings(storage.py())?);
        let take = || torch.helper(py, &torch.device_checksum, (storage,));
        let tensor = device.on_stream(py, stream, take)?.unbind();
        Ok(Digest { tensor, device: device.clone(), stream })
    }
}

/// The first pair that differs, found with one wait for the device.
pub fn first_mismatch(py: Python<'_>, pairs: &[[Arc<Digest>; 2]]) -> PyResult<Option<usize>> {
    let mut awaited = Vec::new();
    for Digest { device, stream, .. } in pairs.iter().flatten().map(Arc::as_ref) {
        if !awaited.contains(&(device.tag, *stream)) {
            awaited.push((device.tag, *stream));
            let current = device.current_stream(py)?;
            let other = stream.filter(|_| *stream != current);
            other.into_iter().try_for_each(|stream| device.wait_for(py, stream))?;
        }
    }
    let tensors: Vec<_> =
        pairs.iter().map(|[found, expected]| (&found.tensor, &expected.tensor)).collect();
    let torch = bindings(py)?;
    torch.helper(py, &torch.first_mismatch, (tensors,))?.extract()
}

/// For `bytes` bytes and products that make `result` bytes of each row: the rows and width of each
/// product, the bytes of the tail, and those of the digest.
#[pyfunction]
pub fn digest_plan(bytes: u64, result: u64) -> (Vec<(u64, u64)>, u64, u64) {
    let DigestPlan { folds, tail, bytes } = DigestPlan::new(bytes, result);
    (folds.into_iter().map(|fold| (fold.rows, fold.width)).collect(), tail, bytes)
}
