//! Keeps lowtide's work on a storage in order with the work that other streams have queued on it.
//!
//! The user's code orders its own ops, but it counts on saved tensors living until backward, and
//! it knows nothing of checksums and replays. With a single stream, nothing here waits.

use std::cell::RefCell;

use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::devices::{Device, StreamId};

type StreamSet = SmallVec<[StreamId; 2]>;

#[derive(Clone, Default)]
struct State {
    /// Several streams may each write a part of it. There are none for a borrowed storage, which
    /// lowtide reads only where the user's own op did.
    writers: StreamSet,
    /// The streams that have used it, the writers included. The allocator knows of them.
    users: StreamSet,
    /// Those that have waited for the writers since the last write.
    ordered: StreamSet,
}

/// The streams that may have work queued on one storage.
#[derive(Default)]
pub struct Streams(RefCell<State>);

impl Streams {
    /// For a storage that has just been made, on the current stream.
    pub fn fresh(py: Python<'_>, device: &Device) -> PyResult<Streams> {
        let only: StreamSet = device.current_stream(py)?.into_iter().collect();
        let state = State { writers: only.clone(), users: only.clone(), ordered: only };
        Ok(Streams(RefCell::new(state)))
    }

    /// The storage has new memory, which has just been filled on the current stream.
    pub fn renew(&self, py: Python<'_>, device: &Device) -> PyResult<()> {
        self.0.replace(Streams::fresh(py, device)?.0.into_inner());
        Ok(())
    }

    /// The stream that joined its writers last.
    pub fn writer(&self) -> Option<StreamId> {
        self.0.borrow().writers.last().copied()
    }

    /// The user's code is about to use `storage`, or a part of it, on the current stream.
    pub fn note_use(
        &self,
        device: &Device,
        storage: &Bound<'_, PyAny>,
        writes: bool,
    ) -> PyResult<()> {
        let Some(current) = device.current_stream(storage.py())? else { return Ok(()) };
        if !self.0.borrow().users.contains(&current) {
            device.record_stream(storage)?;
            self.0.borrow_mut().users.push(current);
        }
        if writes {
            let State { writers, ordered, .. } = &mut *self.0.borrow_mut();
            ordered.retain(|stream| *stream == current);
            writers.extend((!writers.contains(&current)).then_some(current));
        }
        Ok(())
    }

    /// Lowtide is about to use all of `storage` on the current stream, or to hand it to backward.
    pub fn acquire(
        &self,
        device: &Device,
        storage: &Bound<'_, PyAny>,
        writes: bool,
    ) -> PyResult<()> {
        let py = storage.py();
        let Some(current) = device.current_stream(py)? else { return Ok(()) };
        let State { writers, users, ordered } = self.0.borrow().clone();
        if !writes && ordered.contains(&current) {
            return Ok(());
        }
        for stream in (if writes { users } else { writers }).into_iter().filter(|&it| it != current)
        {
            device.wait_for(py, stream)?;
        }
        self.0.borrow_mut().ordered.push(current);
        self.note_use(device, storage, writes)
    }
}
