//! The decisions of `lowtide.chunked`, for Python.

use std::hash::{Hash, Hasher};

use lowtide_budget::scopes::{self, Footprint};
use lowtide_chunk::{
    Account, Batch, Content, Cut, Differences, Joint, Leaf, ProbeError, Ranks, Runs, Schedule,
    Sizer,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rustc_hash::FxHasher;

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

fn leaves_of(described: &[Described<'_>]) -> Vec<Leaf> {
    described.iter().map(Described::leaf).collect()
}

/// Equal for calls that probably take one path through the function, whatever their sizes.
fn form_of(arguments: &[Described<'_>]) -> u64 {
    let mut form = FxHasher::default();
    for Described { path, shape, value, .. } in arguments {
        let switch = value.extract::<Option<bool>>().ok();
        (path, shape.as_ref().map(Vec::len), switch).hash(&mut form);
    }
    form.finish()
}

fn asking<'a>(
    is_same: &'a Bound<'_, PyAny>,
    raised: &'a mut PyResult<()>,
) -> impl FnMut(usize) -> bool + 'a {
    move |index| {
        let answer = is_same.call1((index,)).and_then(|it| it.is_truthy());
        answer.map_err(|error| *raised = Err(error)).unwrap_or(false)
    }
}

/// The fields of [`Differences`].
type Measured = (f64, f64, f64, bool, bool);

fn differences_of((noise, neighbours, moved, reads_batch, is_discrete): Measured) -> Differences {
    Differences { noise, neighbours, moved, reads_batch, is_discrete }
}

fn runs_of((epsilon, are_alike, draws): (f64, bool, bool)) -> Runs {
    Runs { epsilon, are_alike, draws }
}

fn refusal(error: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("lowtide.chunked: {error}"))
}

/// What a chunked callable remembers between calls.
#[pyclass(module = "lowtide._native")]
#[derive(Default)]
pub struct Chunker(Sizer, Schedule);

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
    joint: Option<Joint>,
    form: u64,
    is_probe_due: bool,
    shared: Vec<Vec<String>>,
    ranks: Ranks,
    account: Account,
}

#[pymethods]
impl ChunkedCall {
    /// `modes` stands for the training flags of the function's modules. Without it there is no probe.
    #[new]
    fn new(
        py: Python<'_>,
        leaves: Vec<Described<'_>>,
        selectors: Option<Vec<String>>,
        size: Option<u64>,
        chunker: Py<Chunker>,
        recorder: Option<Py<Recorder>>,
        modes: Option<i64>,
    ) -> PyResult<ChunkedCall> {
        let batch = Batch::find(&leaves_of(&leaves), selectors.as_deref()).map_err(refusal)?;
        let form = form_of(&leaves);
        let schedule = chunker.try_borrow(py)?;
        let is_probe_due = modes.is_some_and(|modes| schedule.1.is_due(form ^ modes as u64));
        let known = modes.filter(|_| !is_probe_due).map(|it| schedule.1.shared(form ^ it as u64));
        let shared = known.unwrap_or_default().to_vec();
        drop(schedule);
        let account = Account::default();
        Ok(ChunkedCall {
            batch,
            size,
            chunker,
            recorder,
            footprints: None,
            running: 0,
            joint: None,
            form,
            is_probe_due,
            shared,
            ranks: Ranks::default(),
            account,
        })
    }

    #[getter]
    fn is_split(&self) -> Vec<bool> {
        self.batch.is_split.clone()
    }

    /// The first and the end of the next chunk's rows; `None` after the last.
    fn next_chunk(&mut self, py: Python<'_>) -> PyResult<Option<(u64, u64)>> {
        self.ranks.check().map_err(refusal)?;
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
        if self.running < self.batch.rows {
            self.batch.check_cut().map_err(refusal)?;
        }
        let is_known = self.size.is_some() || self.running == cut.remaining;
        let left = is_known.then(|| cut.remaining.div_ceil(self.running));
        self.ranks.begin_chunk(left, self.is_probe_due);
        let account = &mut self.account;
        (account.rows, account.chunks) = (done + self.running, account.chunks + 1);
        account.size = account.size.max(self.running);
        Ok(Some((done, account.rows)))
    }

    /// Raises unless the running chunk's output can be joined to the others. `is_same` tells whether
    /// the leaf with an index has been equal in all chunks.
    fn add_output(
        &mut self,
        output: Vec<Described<'_>>,
        is_same: Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let Some(joint) = &mut self.joint else {
            self.joint = Some(Joint::new(leaves_of(&output), self.running, &self.shared));
            return Ok(());
        };
        let mut raised = Ok(());
        let verdict = joint.add(&leaves_of(&output), self.running, asking(&is_same, &mut raised));
        raised.and(verdict.map_err(refusal))
    }

    #[getter]
    fn is_per_row(&self) -> Vec<bool> {
        self.joint.as_ref().map(|it| it.is_per_row().to_vec()).unwrap_or_default()
    }

    fn ask_ranks(&mut self) -> Option<[i64; 3]> {
        self.ranks.ask()
    }

    fn hear_ranks(&mut self, most: [i64; 3]) {
        self.ranks.hear(most);
    }

    /// One chunk is the whole batch, whatever the function does.
    #[getter]
    fn needs_probe(&self) -> bool {
        self.account.chunks > 1 && (self.is_probe_due || self.ranks.any_probes)
    }

    fn probe_rows(&self, measures: Vec<Vec<i64>>) -> [Vec<usize>; 4] {
        lowtide_chunk::probe_rows(self.batch.rows as usize, &measures)
    }

    /// Raises unless the probe's runs show rows that are independent.
    fn judge(
        &mut self,
        outputs: [Vec<Described<'_>>; 4],
        differences: Vec<Measured>,
        runs: (f64, bool, bool),
        is_same: Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (arguments, mut raised) = (self.arguments(), Ok(()));
        let Some(joint) = &mut self.joint else { return Ok(()) };
        let differences: Vec<_> = differences.into_iter().map(differences_of).collect();
        let runs = runs_of(runs);
        let outputs = outputs.map(|it| leaves_of(&it));
        let verdict =
            runs.judge(&outputs, &differences, &arguments, joint, asking(&is_same, &mut raised));
        raised.and(verdict.map_err(refusal))
    }

    /// Raises if running a batch in two parts has changed any of these tensors.
    fn judge_state(
        &self,
        changes: Vec<(String, Measured)>,
        runs: (f64, bool, bool),
    ) -> PyResult<()> {
        let changes = changes.into_iter().map(|(name, it)| (name, differences_of(it)));
        runs_of(runs).judge_state(changes.collect(), &self.arguments()).map_err(refusal)
    }

    fn refuse_counting_embedding(&self) -> PyResult<()> {
        Err(refusal(ProbeError::CountsWords(self.arguments())))
    }

    /// What to add to an error that a chunk has raised.
    fn note(&self) -> Option<String> {
        (self.running < self.batch.rows).then(|| self.batch.note(self.running))
    }

    fn refuse_batch_norm(&self, layer: String) -> PyResult<()> {
        Err(refusal(ProbeError::BatchNorm { layer, arguments: self.arguments() }))
    }

    /// The error for a function that raised in the probe.
    fn failure(&self) -> PyErr {
        refusal(ProbeError::Fails(self.arguments()))
    }

    fn warning(&self, sums_in_bfloat16: bool) -> Option<String> {
        self.account.warning(sums_in_bfloat16)
    }

    /// Call it once the chunks' own outputs have been let go. `modes` is as for `new`.
    fn finish(&self, py: Python<'_>, modes: Option<i64>) -> PyResult<ChunkReport> {
        if let (Some(modes), Some(joint), 2..) = (modes, &self.joint, self.account.chunks) {
            self.chunker.try_borrow_mut(py)?.1.pass(self.form ^ modes as u64, joint);
        }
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
    fn arguments(&self) -> String {
        self.batch.names.join(", ")
    }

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
