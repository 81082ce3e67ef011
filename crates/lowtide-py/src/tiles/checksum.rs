//! Checksums of the storages that tiles are made from. They are compared at once, since a tile may
//! be read by the user's code.

use std::sync::Arc;

use lowtide_tape::{Backend, Comparison};
use pyo3::prelude::*;

use crate::backend::Checksum;
use crate::buffer::Buffer;
use crate::shared::SharedSession;
use crate::tensors::{Kind, bytes_of};

fn buffer(storage: &Bound<'_, PyAny>, kind: &Arc<Kind>) -> PyResult<Buffer> {
    Buffer::new(storage.clone(), bytes_of(storage)?, kind.clone())
}

pub fn of(
    shared: &SharedSession,
    storage: &Bound<'_, PyAny>,
    kind: &Arc<Kind>,
) -> PyResult<Checksum> {
    let buffer = buffer(storage, kind)?;
    shared.with(storage.py(), |session| Ok(session.backend().checksum(&buffer)?))
}

/// Anything matches if nothing is `expected`.
pub fn matches(
    shared: &SharedSession,
    storage: &Bound<'_, PyAny>,
    kind: &Arc<Kind>,
    expected: Option<Checksum>,
) -> PyResult<bool> {
    let Some(expected) = expected else { return Ok(true) };
    let buffer = buffer(storage, kind)?;
    shared.with(storage.py(), |session| {
        let backend = session.backend();
        Ok(match backend.verify(&buffer, &expected)? {
            Comparison::Same => true,
            Comparison::Different => false,
            Comparison::Later(pending) => backend.first_mismatch(&[pending])?.is_none(),
        })
    })
}
