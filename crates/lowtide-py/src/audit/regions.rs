//! One call of a stock checkpoint, as `lowtide._audit.regions` reports it.

use lowtide_audit::recompute::{self, Action, Ending, Stream};
use lowtide_audit::{Finding, Place};
use pyo3::prelude::*;

use super::auditor::{Auditor, State, guarded};
use super::held::Held;
use super::tools::{attempt, hidden, use_tool};

/// The name under which a region's own events are listed.
const CHECKPOINT: &str = "torch.utils.checkpoint";

/// A run that has begun.
struct Running {
    start: u64,
    /// A digest of the state of Python's and NumPy's generators then.
    generators: isize,
    delivered: usize,
}

/// It belongs to the autograd graph, and dies with it.
#[pyclass(module = "lowtide._native.audit")]
pub struct Region {
    auditor: Py<Auditor>,
    is_reentrant: bool,
    running: Option<Running>,
    first: Option<recompute::Region>,
    second: Option<Stream>,
    /// This region's replay made the list of its thread's replayed nodes.
    owns_nodes: bool,
    finding: Option<Finding>,
}

fn generators(py: Python<'_>) -> PyResult<isize> {
    use_tool(py, |it| &it.host_generators, ())?.extract()
}

#[pymethods]
impl Region {
    #[new]
    fn new(auditor: Py<Auditor>, is_reentrant: bool) -> Region {
        let (running, first, second, finding) = (None, None, None, None);
        Region { auditor, is_reentrant, running, first, second, owns_nodes: false, finding }
    }

    /// The first run, or a replay, begins. Returns false for a replay inside the first run.
    fn begin(&mut self, py: Python<'_>) -> PyResult<bool> {
        if self.running.is_some() {
            return Ok(false);
        }
        self.with(py, |this, state| {
            let (entry, is_replay) = (state.places.here(py, CHECKPOINT)?.0, this.first.is_some());
            let generators = generators(py)?;
            this.running = Some(Running {
                start: state.watch.begin(entry, is_replay),
                generators,
                delivered: 0,
            });
            this.owns_nodes = this.is_reentrant && is_replay && state.places.begin_replay();
            Ok(true)
        })
    }

    /// The run saves this tensor for backward or, if it is reentrant, returns it. Gives its number.
    fn deliver(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
        let py = tensor.py();
        self.with(py, |this, state| {
            let Some(running) = &mut this.running else { return Ok(0) };
            let site = state.places.here(py, CHECKPOINT)?.0;
            let seen = Held::of(tensor)?.map(|held| attempt(py, state.watch.see(&held, true)));
            let seen = Vec::from_iter(seen.transpose()?.flatten());
            state.watch.note(Action::Deliver, site, seen, Some(running.start));
            running.delivered += 1;
            Ok(running.delivered - 1)
        })
    }

    /// The run ends. A replay is judged. `error` is the message of what it raised.
    fn end(&mut self, py: Python<'_>, error: Option<&str>, is_selective: bool) -> PyResult<()> {
        self.with(py, |this, state| {
            let Some(running) = this.running.take() else { return Ok(()) };
            let Some(mut stream) = state.watch.end(running.start) else { return Ok(()) };
            stream.is_selective = is_selective;
            stream.draws_on_host = generators(py)? != running.generators;
            let Some(first) = &this.first else {
                this.first =
                    Some(recompute::Region { first: stream, is_reentrant: this.is_reentrant });
                return Ok(());
            };
            let finding = first.judge(&stream, error.map_or(Ending::Normal, Ending::Raised));
            this.second = Some(stream);
            this.report(state, finding);
            Ok(())
        })
    }

    /// Backward takes the saved tensor with this number from the replay.
    fn unpacked(&mut self, number: usize, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        self.with(tensor.py(), |this, state| {
            let (Some(first), Some(second), None) = (&this.first, &this.second, &this.finding)
            else {
                return Ok(());
            };
            if let Some(held) = Held::of(tensor)?
                && state.watch.histories.of(&held.storage)?.is_written_since(second.start)
            {
                let finding = first.judge_unpacked(second, number, &state.watch.see(&held, true)?);
                this.report(state, finding);
            }
            Ok(())
        })
    }

    /// A reentrant replay has been differentiated, or has failed.
    fn finish(&mut self, py: Python<'_>) {
        if std::mem::take(&mut self.owns_nodes) {
            self.auditor.get().state(py).places.end_replay();
        }
    }

    /// The first run is over, and no argument needs a gradient.
    fn never_replays(&mut self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |this, state| {
            this.report(state, this.first.as_ref().and_then(recompute::Region::judge_frozen));
            Ok(())
        })
    }

    /// The caller holds a key-value cache with tokens in it, and has not passed it in.
    fn lacks_cache(&mut self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |this, state| {
            let place = Place::clone(&state.places.here(py, CHECKPOINT)?.0);
            this.report(state, Some(recompute::Region::withheld_cache(place)));
            Ok(())
        })
    }

    /// What to add to an exception with this message that came out of the region's backward.
    fn explain(&mut self, py: Python<'_>, message: &str) -> PyResult<Option<String>> {
        self.with(py, |this, state| {
            if let (Some(first), None) = (&this.first, &this.finding)
                && message.contains("modified by an inplace operation")
            {
                let finding = match &this.second {
                    Some(second) => first.judge_complaint(second, message),
                    None => first.judge_refusal(|id| state.watch.histories.find(id)),
                };
                this.report(state, finding);
            }
            Ok(this.finding.as_ref().map(Finding::to_string))
        })
    }
}

impl Region {
    fn with<T>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut Region, &mut State) -> PyResult<T>,
    ) -> PyResult<T> {
        let auditor = self.auditor.clone_ref(py);
        guarded(|| hidden(py, || work(self, &mut auditor.get().state(py))))
    }

    fn report(&mut self, state: &mut State, finding: Option<Finding>) {
        // A faulty kernel that makes the two runs differ has its own finding.
        let is_echo = |it: &Finding| it.cause == "nondeterministic" && state.ledger.has_culprits();
        let auditor = self.auditor.get();
        if let Some(finding) = finding.filter(|it| !is_echo(it) && auditor.covers(&it.place.op)) {
            state.ledger.add(finding.clone());
            self.finding = Some(finding);
        }
    }
}
