//! The whole result of a product, which only lowtide can reach. It is freed or overwritten when
//! memory is short, and then made again and compared like any replay.

use std::sync::{Arc, Mutex};

use lowtide_budget::refusals::offload_after;
use lowtide_budget::tiling::Counts;
use lowtide_text::product_differs;
use lowtide_tile::Counted;
use lowtide_units::Bytes;
use pyo3::prelude::*;

use super::kernels::Tiler;
use super::{Node, checksum, leaves, locked};
use crate::backend::Checksum;
use crate::errors::replay_error;
use crate::shared::SharedSession;
use crate::tensors::{is_sole_reference, storage_of};

/// See the module's description.
pub struct Cache {
    /// Its gradient will be asked for.
    pub needs_grad: bool,
    inexact_saving: Bytes,
    counts: Counts,
    _product: Counted,
    kept: Mutex<Option<Kept>>,
    /// Taken when it is first given up.
    checksum: Mutex<Option<Checksum>>,
}

/// The storage, and its place in the step's counts.
pub struct Kept {
    pub storage: Py<PyAny>,
    _counted: [Counted; 2],
}

impl Cache {
    pub fn new(bytes: Bytes, inexact_saving: Bytes, needs_grad: bool, counts: Counts) -> Cache {
        let (kept, checksum, _product) =
            (Mutex::new(None), Mutex::new(None), counts.products.add(bytes));
        Cache { needs_grad, inexact_saving, counts, _product, kept, checksum }
    }

    pub fn is_kept(&self) -> bool {
        locked(&self.kept).is_some()
    }

    /// Whether no tensor refers to it, as one that the tape has recorded may.
    pub fn is_private(&self) -> bool {
        locked(&self.kept).as_ref().is_none_or(|it| is_sole_reference(&it.storage))
    }

    /// The storage of `node`, whose cache this is. It is made if need be.
    pub fn storage<'py>(
        &self,
        py: Python<'py>,
        shared: &SharedSession,
        tiler: &mut Tiler<'py>,
        node: &Node,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(kept) = &*locked(&self.kept) {
            return Ok(kept.storage.bind(py).clone());
        }
        let Counts { cached, inexact_saving, .. } = &self.counts;
        let _counted = [cached.add(Bytes(node.bytes())), inexact_saving.add(self.inexact_saving)];
        leaves::verify(py, shared, &node.inputs)?;
        let storage = loop {
            match tiler.make_whole(node) {
                Ok(whole) => break storage_of(&whole)?,
                // It takes one segment, which weights and state may stand in the way of.
                Err(error) => {
                    shared.with(py, |it| offload_after(it, error, Bytes(node.bytes())))?
                }
            }
        };
        shared.with(py, |session| {
            Ok(session.backend().made(storage.clone(), node.bytes(), &node.kind).map(drop)?)
        })?;
        let expected = locked(&self.checksum).clone();
        if !checksum::matches(shared, &storage, &node.kind, expected)? {
            return Err(replay_error(py, product_differs(node.rows, node.width)));
        }
        let _earlier =
            locked(&self.kept).replace(Kept { storage: storage.clone().unbind(), _counted });
        Ok(storage)
    }

    /// Gives up the storage of `node`, which is made again if it is ever needed.
    pub fn take(
        &self,
        py: Python<'_>,
        shared: &SharedSession,
        node: &Arc<Node>,
    ) -> PyResult<Option<Kept>> {
        let storage = locked(&self.kept).as_ref().map(|it| it.storage.bind(py).clone());
        if let Some(storage) = storage.filter(|_| locked(&self.checksum).is_none()) {
            let checksum = checksum::of(shared, &storage, &node.kind)?;
            *locked(&self.checksum) = Some(checksum);
        }
        Ok(locked(&self.kept).take())
    }
}
