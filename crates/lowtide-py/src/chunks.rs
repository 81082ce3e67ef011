//! The decisions of `lowtide.chunked`, for Python.

use lowtide_budget::scopes::{self, Footprint};
use lowtide_chunk::{Account, Batch, Content, Cut, Leaf, Sizer, check_output};
use lowtide_tape::Backend;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::recorder::Recorder;

/// For `"auto"` where nothing has been measured and nothing will be.
const USUAL_ROWS: u64 = 64;

/// Mirrors `lowtide._structures.Leaf`.
#[derive(FromPyObject)]
pub struct Described<'py> {
    path: Vec<String>,
    position: Option<usize>,
    shape: Option<Vec<u64>>,
    length: Option<u64>,
    value: Bound<'py, PyAny>,
}

impl Described<'_> {
    fn leaf(&self) -> Leaf {
        let tensor = self.shape.clone().map(Content::Tensor);
        let content = tensor.or(self.length.map(Content::Items)).unwrap_or(Content::Other);
        Leaf { path: self.path.clone(), position: self.position, content }
    }
}

fn refusal(error: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("lowtide.chunked: {error}"))
}

/// What a chunked callable remembers between calls.
#[pyclass(module = "lowtide._native")]
#[derive(Default)]
pub struct Chunker(Sizer);

#[pymethods]
impl Chunker {
    #[new]
    fn new() -> Chunker {
        Chunker::default()
    }
}

/// One call of a chunked callable.
#[pyclass(module = "lowtide._native")]
pub struct ChunkedCall {
    batch: Batch,
    /// `None` for `"auto"`.
    size: Option<u64>,
    chunker: Py<Chunker>,
    recorder: Option<Py<Recorder>>,
    /// Before the first chunk, and before the running one.
    footprints: Option<(Footprint, Footprint)>,
    /// The rows of the running chunk.
    running: u64,
    /// The first chunk's output. Its tensors are not held.
    first: Option<(Vec<Leaf>, Vec<Py<PyAny>>)>,
    account: Account,
}

#[pymethods]
impl ChunkedCall {
    #[new]
    fn new(
        leaves: Vec<Described<'_>>,
        selectors: Option<Vec<String>>,
        size: Option<u64>,
        chunker: Py<Chunker>,
        recorder: Option<Py<Recorder>>,
    ) -> PyResult<ChunkedCall> {
        let leaves: Vec<_> = leaves.iter().map(Described::leaf).collect();
        let batch = Batch::find(&leaves, selectors.as_deref()).map_err(refusal)?;
        let account = Account::default();
        Ok(ChunkedCall {
            batch,
            size,
            chunker,
            recorder,
            footprints: None,
            running: 0,
            first: None,
            account,
        })
    }

    #[getter]
    fn is_split(&self) -> Vec<bool> {
        self.batch.is_split.clone()
    }

    /// The first and the end of the next chunk's rows; `None` after the last.
    fn next_chunk(&mut self, py: Python<'_>) -> PyResult<Option<(u64, u64)>> {
        let (done, now) = (self.account.rows, self.footprint(py)?);
        let cut = Cut {
            row_signature: self.batch.row_signature,
            remaining: self.batch.rows - done,
            room: now.and_then(|now| now.room).map(|room| room.0),
        };
        let mut chunker = self.chunker.try_borrow_mut(py)?;
        if let (Some(now), Some(recorder)) = (now, &self.recorder) {
            let (first, last) = self.footprints.unwrap_or((now, now));
            if self.size.is_none() && self.running > 0 {
                recorder.get().session.with(py, |session| {
                    let saved = now.plain.above(last.plain).0;
                    chunker.0.learn(cut, self.running, saved, || scopes::trained_bytes(session).0);
                    Ok(())
                })?;
            }
            self.footprints = Some((first, now));
        }
        if cut.remaining == 0 {
            return Ok(None);
        }
        self.running = match (self.size, now) {
            (Some(size), _) => size.min(cut.remaining),
            (None, Some(_)) => chunker.0.next(cut),
            (None, None) => chunker.0.next_unmeasured(cut, USUAL_ROWS),
        };
        let account = &mut self.account;
        (account.rows, account.chunks) = (done + self.running, account.chunks + 1);
        account.size = account.size.max(self.running);
        Ok(Some((done, account.rows)))
    }

    /// Raises unless the running chunk's output can be joined to the others.
    fn check_output(&mut self, py: Python<'_>, output: Vec<Described<'_>>) -> PyResult<()> {
        let leaves: Vec<_> = output.iter().map(Described::leaf).collect();
        let constant = |it: &Described<'_>| match it.shape {
            Some(_) => py.None(),
            None => it.value.clone().unbind(),
        };
        let (first, constants) = self
            .first
            .get_or_insert_with(|| (leaves.clone(), output.iter().map(constant).collect()));
        let is_same = |index: usize| {
            let (value, expected) = (&output[index].value, &constants[index]);
            value.is(expected) || value.eq(expected).unwrap_or(false)
        };
        check_output(first, &leaves, self.running, is_same).map_err(refusal)
    }

    /// The warnings that are due. `layer` is a batch norm in training mode that the caller has found
    /// among the modules; the tape finds those that a function only closes over.
    fn warnings(
        &self,
        py: Python<'_>,
        layer: Option<String>,
        sums_in_bfloat16: bool,
    ) -> PyResult<Vec<String>> {
        let seen = match &self.recorder {
            Some(recorder) => recorder.get().session.with(py, |session| {
                let site = session.backend().batch_norm.take();
                let site = site.map(|site| session.backend().describe(site));
                Ok(site.map(|it| format!("{} at {}", it.module.unwrap_or(it.op), it.line)))
            })?,
            None => None,
        };
        Ok(self.account.warnings(layer.or(seen).as_deref(), sums_in_bfloat16))
    }

    /// Call it once the chunks' own outputs have been let go.
    fn report(&self, py: Python<'_>) -> PyResult<ChunkReport> {
        let mut account = self.account;
        if let (Some(now), Some((first, _))) = (self.footprint(py)?, self.footprints) {
            account.records = now.records.saturating_sub(first.records);
            account.kept = now.roots.above(first.roots).0;
            account.spare = now.spare.above(first.spare).0;
        }
        Ok(ChunkReport(account))
    }
}

impl ChunkedCall {
    fn footprint(&self, py: Python<'_>) -> PyResult<Option<Footprint>> {
        let read = |recorder: &Py<Recorder>| recorder.get().session.with(py, scopes::footprint);
        self.recorder.as_ref().map(read).transpose()
    }
}

/// What the last call of a chunked callable did, and what it holds until backward.
#[pyclass(frozen, module = "lowtide._native")]
pub struct ChunkReport(Account);

#[pymethods]
impl ChunkReport {
    /// How many chunks ran.
    #[getter]
    fn chunks(&self) -> u64 {
        self.0.chunks
    }

    /// The rows of the largest chunk.
    #[getter]
    fn size(&self) -> u64 {
        self.0.size
    }

    /// How many values, ops and saved tensors it put on record.
    #[getter]
    fn records(&self) -> u64 {
        self.0.records
    }

    /// The bytes of tensors that it keeps because they cannot be recomputed.
    #[getter]
    fn kept_bytes(&self) -> u64 {
        self.0.kept
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}
