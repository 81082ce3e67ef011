//! Keeps lowtide's work on a storage in order with the work that other streams have queued on it.
//!
//! The user's code orders its own ops, but it counts on saved tensors living until backward, and
//! it knows nothing of checksums and replays. With a single stream, nothing here waits.

use std::cell::RefCell;

use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::devices::{Device, StreamId};

#[derive(Default)]
struct State {
    /// Where it was last written; `None` if the user has ordered that before any read of ours.
    writer: Option<StreamId>,
    /// The streams that have used it since, the writer included. The allocator knows of them.
    users: SmallVec<[StreamId; 2]>,
}

/// The streams that may have work queued on one storage.
#[derive(Default)]
pub struct Streams(RefCell<State>);

impl Streams {
    /// For a storage that has just been made, on the current stream.
    pub fn fresh(py: Python<'_>, device: &Device) -> PyResult<Streams> {
        let writer = device.current_stream(py)?;
        Ok(Streams(RefCell::new(State { writer, users: writer.into_iter().collect() })))
    }

    /// For a storage that outlives the step, so that the allocator need not be told of its use.
    pub fn lasting(py: Python<'_>, device: &Device) -> PyResult<Streams> {
        let users = device.current_stream(py)?.into_iter().collect();
        Ok(Streams(RefCell::new(State { writer: None, users })))
    }

    pub fn writer(&self) -> Option<StreamId> {
        self.0.borrow().writer
    }

    /// The user's code is about to use `storage` on the current stream.
    pub fn note_use(
        &self,
        device: &Device,
        storage: &Bound<'_, PyAny>,
        writes: bool,
    ) -> PyResult<()> {
        let Some(current) = device.current_stream(storage.py())? else { return Ok(()) };
        self.add_user(device, storage, current, writes)
    }

    /// Lowtide is about to use `storage` on the current stream, or to hand it to backward.
    pub fn acquire(
        &self,
        device: &Device,
        storage: &Bound<'_, PyAny>,
        writes: bool,
    ) -> PyResult<()> {
        let py = storage.py();
        let Some(current) = device.current_stream(py)? else { return Ok(()) };
        let earlier: SmallVec<[StreamId; 2]> = match &*self.0.borrow() {
            State { users, .. } if writes => users.clone(),
            State { users, .. } if users.contains(&current) => return Ok(()),
            State { writer, .. } => writer.iter().copied().collect(),
        };
        for stream in earlier.into_iter().filter(|&stream| stream != current) {
            device.wait_for(py, stream)?;
        }
        self.add_user(device, storage, current, writes)
    }

    fn add_user(
        &self,
        device: &Device,
        storage: &Bound<'_, PyAny>,
        current: StreamId,
        writes: bool,
    ) -> PyResult<()> {
        if !self.0.borrow().users.contains(&current) {
            device.record_stream(storage)?;
            self.0.borrow_mut().users.push(current);
        }
        if writes {
            self.0.replace(State { writer: Some(current), users: [current].into_iter().collect() });
        }
        Ok(())
    }
}
