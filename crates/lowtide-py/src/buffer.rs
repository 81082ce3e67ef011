//! The tape's reference to a storage.

use std::cell::RefCell;
use std::sync::Arc;

use lowtide_fp8::Blocks;
use lowtide_ops::Speeds;
use lowtide_tape::Codec;
use lowtide_text::ReplayCause;
use lowtide_units::{Bytes, Nanos};
use pyo3::intern;
use pyo3::prelude::*;

use crate::backend::{Call, Checksum};
use crate::bytes;
use crate::devices::Device;
use crate::offload::{Shelved, skew_of};
use crate::originals::Originals;
use crate::streams::Streams;
use crate::tensors::{Kind, bytes_of, is_sole_reference};
use crate::torch::bindings;
use crate::versions::Version;

/// Up to this size, going through PyTorch would take longer than copying on the host does.
const SMALL_COPY: u64 = 64 << 10;

/// A tensor argument, with what has been read off it already.
pub struct Source {
    pub tensor: Py<PyAny>,
    pub storage: Py<PyAny>,
    pub bytes: u64,
    pub kind: Arc<Kind>,
}

/// One reference to a storage.
pub struct Buffer {
    pub storage: Py<PyAny>,
    pub bytes: u64,
    pub kind: Arc<Kind>,
    /// That of its tensor, if it is borrowed.
    version: Option<Version>,
    /// It is borrowed from a parameter.
    is_weight: bool,
    streams: Streams,
    /// What passes for its checksum, if it is an op's workspace.
    pub stand_in: Option<Box<Checksum>>,
    pub originals: Originals,
    /// Present while the storage is empty, and its bytes are in a file.
    pub shelved: RefCell<Option<Box<Shelved>>>,
}

impl Buffer {
    /// For a storage that has just been made, on the current stream.
    pub fn new(storage: Bound<'_, PyAny>, bytes: u64, kind: Arc<Kind>) -> PyResult<Buffer> {
        let streams = Streams::fresh(storage.py(), &kind.device)?;
        Ok(Buffer { streams, ..Buffer::unused(storage.unbind(), bytes, kind) })
    }

    fn unused(storage: Py<PyAny>, bytes: u64, kind: Arc<Kind>) -> Buffer {
        let (version, is_weight, streams, stand_in, originals, shelved) = Default::default();
        Buffer { storage, bytes, kind, version, is_weight, streams, stand_in, originals, shelved }
    }

    /// For a storage that was made elsewhere.
    pub fn borrowed(py: Python<'_>, source: &Source, is_weight: bool) -> PyResult<Buffer> {
        let version = Version::of(source.tensor.bind(py), &source.kind)?;
        let buffer =
            Buffer::unused(source.storage.clone_ref(py), source.bytes, source.kind.clone());
        Ok(Buffer { version, is_weight, ..buffer })
    }

    /// What has happened to it since it was borrowed, if anything has.
    pub fn changed(&self, py: Python<'_>) -> PyResult<Option<ReplayCause>> {
        self.unshelve(py)?;
        if bytes_of(self.storage.bind(py))? < self.bytes {
            return Ok(Some(ReplayCause::InputResized));
        }
        let Some(version) = &self.version else { return Ok(None) };
        Ok(version.has_changed(py)?.then_some(ReplayCause::InputModified))
    }

    /// The user's op is about to use it on the current stream.
    pub fn note_use(&self, py: Python<'_>, writes: bool) -> PyResult<()> {
        if self.streams.writer().is_none() {
            return Ok(());
        }
        self.streams.note_use(&self.kind.device, self.storage.bind(py), writes)
    }

    /// A new storage with its bytes.
    pub fn copy_storage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.unshelve(py)?;
        // What is borrowed is copied just before the user's own op reads it, on that stream.
        if self.streams.writer().is_some() {
            self.acquire(py, false)?;
        }
        let (torch, storage, kind) = (bindings(py)?, self.storage.bind(py), &self.kind);
        if kind.device.is_cpu && skew_of(storage)? != 0 {
            return torch.helper(py, &torch.copy_storage, (storage,));
        }
        torch.bare(py, || {
            let size = bytes_of(storage)?;
            let copy = kind.allocate(py, size)?;
            if !(kind.device.is_cpu && (1..=SMALL_COPY).contains(&size)) {
                return copy.call_method1(intern!(py, "copy_"), (storage,));
            }
            bytes::writing(&copy, |to| bytes::reading(storage, |from| to.copy_from_slice(from)))??;
            Ok(copy)
        })
    }

    /// The storage, once the current stream may read it or, if it `writes`, change it.
    pub fn acquire<'py>(&self, py: Python<'py>, writes: bool) -> PyResult<&Bound<'py, PyAny>> {
        let storage = self.storage.bind(py);
        self.unshelve(py)?;
        // The allocator need not hear of a weight that the model still holds: backward waits for
        // its replays before it returns.
        if self.is_weight && self.streams.writer().is_none() && !is_sole_reference(&self.storage) {
            return Ok(storage);
        }
        self.streams.acquire(&self.kind.device, storage, writes)?;
        Ok(storage)
    }

    fn unshelve(&self, py: Python<'_>) -> PyResult<()> {
        let mut shelved = self.shelved.borrow_mut();
        let Some(file) = shelved.as_ref() else { return Ok(()) };
        file.restore(self.storage.bind(py))?;
        *shelved = None;
        self.renew_streams(py)
    }

    /// See [`Streams::renew`].
    pub fn renew_streams(&self, py: Python<'_>) -> PyResult<()> {
        self.streams.renew(py, &self.kind.device)
    }

    pub fn is_on(&self, device: &Device) -> bool {
        self.kind.device.tag == device.tag
    }

    pub fn is_on_cpu(&self) -> bool {
        self.kind.device.is_cpu
    }

    /// Whether the storage is where its kind says.
    pub fn is_on_its_device(&self, py: Python<'_>) -> bool {
        let device = self.storage.bind(py).getattr(intern!(py, "device"));
        device.and_then(|it| it.eq(&self.kind.device.torch_device)).unwrap_or(false)
    }

    pub fn bits_codec(&self) -> Option<Codec<Call>> {
        let Buffer { bytes: whole, kind, .. } = self;
        let (bytes, cost) = match kind.device.speeds {
            None => {
                let bytes = lowtide_codec::packed_len(*whole as usize, kind.item_bytes as usize)?;
                (bytes as u64, Nanos(whole / 16))
            }
            Some(speeds) if kind.is_boolean && whole % 64 == 0 => {
                (whole / 8, speeds.transfer_nanos(6, Bytes(3 * whole)))
            }
            Some(_) => return None,
        };
        let call = |packs, bytes| Call::Bits { packs, bytes, kind: kind.clone() };
        let (store, load) = (call(true, bytes), call(false, *whole));
        Some(Codec { store, load, bytes: Bytes(bytes), cost, is_proven: kind.device.is_cpu })
    }

    pub fn fp8_codec(&self) -> Option<Codec<Call>> {
        let Buffer { bytes: whole, kind, .. } = self;
        let blocks = Blocks::of(*whole, kind.item_bytes).filter(|_| kind.is_float)?;
        let call = |packs, bytes| Call::Quantize { packs, bytes, blocks, kind: kind.clone() };
        // An accelerator makes a few passes over the elements, in float32.
        let on_device = |speeds: Speeds| speeds.transfer_nanos(6, Bytes(10 * blocks.elements));
        let cost = kind.device.speeds.map_or(Nanos(blocks.host_nanos()), on_device);
        let (store, load) = (call(true, blocks.bytes()), call(false, *whole));
        Some(Codec { store, load, bytes: Bytes(blocks.bytes()), cost, is_proven: false })
    }

    /// Runs `work`, which reads it, on the stream that wrote it. That seldom has to wait.
    pub fn on_own_stream<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let read = || self.acquire(py, false).and_then(|_| work());
        self.kind.device.on_stream(py, self.streams.writer(), read)
    }
}
