//! The forward of a custom Function: op by op if the dispatcher sees all that it does, and otherwise
//! as one op.

use std::time::Instant;

use lowtide_budget::custom::{self, CustomCall, Function, Start};
use lowtide_budget::{Session, forward};
use lowtide_tape::StorageKey;
use lowtide_text::{Hazard, Note};
use lowtide_units::{Digest, Nanos};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::standing::{Signer, Standing};
use super::trial::{Attempt, Trial, standing_of};
use super::watch::{self, Watch};
use crate::backend::Torch;
use crate::dispatch::Invocation;
use crate::errors::SessionResult;
use crate::guard::within;
use crate::recorder::Recorder;
use crate::tensors::{Parts, attribute_of, each_tensor, is_tensor, key_of};
use crate::torch::bindings;

/// One call. `forward` is a `lowtide._engine.kernels.Forward`.
pub struct FunctionCall<'a, 'py> {
    pub recorder: &'a Recorder,
    pub forward: &'a Bound<'py, PyAny>,
    pub args: &'a Bound<'py, PyTuple>,
}

enum Course<'py> {
    OpByOp(Function),
    Watched(Box<Watched<'py>>),
}

struct Watched<'py> {
    key: Digest,
    trial: Trial,
    start: Start,
    /// One for each argument.
    inputs: Vec<Option<Parts<'py>>>,
    has_object: bool,
}

impl<'py> FunctionCall<'_, 'py> {
    /// Returns a pair: what `forward` returns, and what it saves.
    pub fn run(&self) -> PyResult<Bound<'py, PyAny>> {
        let (py, shared) = (self.args.py(), &self.recorder.session);
        if shared.is_reentered() {
            return self.plainly();
        }
        match shared.with(py, |session| self.choose(session))? {
            Course::OpByOp(function) => self.op_by_op(function, || self.plainly()),
            Course::Watched(watched) => self.watch(*watched),
        }
    }

    fn plainly(&self) -> PyResult<Bound<'py, PyAny>> {
        self.forward.call_method1(intern!(self.args.py(), "run"), self.args)
    }

    fn choose(&self, session: &mut Session<Torch>) -> SessionResult<Course<'py>> {
        let (py, unknown) = (self.args.py(), Ok(Course::OpByOp(Function::Unknown)));
        let needs_grad = || self.forward.getattr(intern!(py, "needs_grad"))?.is_truthy();
        if session.is_passing_through() || !(session.is_recording() || needs_grad()?) {
            return unknown;
        }
        let identity: (u64, u64) = self.forward.getattr(intern!(py, "identity"))?.extract()?;
        let mut signer = Signer::new(identity, false);
        signer.add_all(&mut session.backend().kinds, self.args.iter())?;
        let (key, has_object) = (signer.key(), signer.has_object);
        match standing_of(session, key) {
            Standing::Compiled => return unknown,
            Standing::Kept(hazard) => {
                let name = self.forward.getattr(intern!(py, "name"))?.extract()?;
                session.note(Note::CustomKept(name, hazard));
                return Ok(Course::OpByOp(Function::Opaque));
            }
            _ => {}
        }
        let mut inputs = Vec::new();
        for arg in self.args {
            let is_tensor = is_tensor(bindings(py)?, &arg)?;
            inputs.push(if is_tensor { session.backend().kinds.take_apart(&arg)? } else { None });
        }
        let devices = inputs.iter().flatten().map(|parts| &parts.layout.kind.device);
        let Some(device) = devices.min_by_key(|device| device.is_cpu).cloned() else {
            return unknown;
        };
        if device.is_capturing(py)? || !watch::is_possible(py)? {
            return unknown;
        }
        let checked = inputs.iter().flatten().filter(|_| !has_object);
        let trial = Trial::begin(py, session, key, device, checked)?;
        let start = custom::start(session)?;
        Ok(Course::Watched(Box::new(Watched { key, trial, start, inputs, has_object })))
    }

    fn op_by_op<T>(&self, function: Function, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let (py, shared) = (self.args.py(), &self.recorder.session);
        let outer = shared.with(py, |session| Ok(custom::set_function(session, function)))?;
        let result = work();
        shared.with(py, |session| Ok(custom::set_function(session, outer))).and(result)
    }

    fn dispatch(&self, attempt: Attempt, writes: Vec<bool>) -> PyResult<Bound<'py, PyAny>> {
        let py = self.args.py();
        let func =
            &self.forward.call_method1(intern!(py, "operator"), (PyTuple::new(py, writes)?,))?;
        let operator = self
            .recorder
            .session
            .with(py, |session| Ok(session.backend().operators.get(func)?))?;
        let args = self.args.iter().chain([self.forward.clone()]).collect::<Vec<_>>();
        let invocation = Invocation { func, args: &PyTuple::new(py, args)?, kwargs: None };
        let unrecorded = self.forward.call_method0(intern!(py, "unrecorded"))?;
        let index = operator.index;
        within(unrecorded, || invocation.dispatch(self.recorder, operator, true, Some(attempt)))
            .map_err(|error| self.recorder.op_failed(py, index, error))
    }

    /// Records it op by op, in the hope that it calls no kernel, and starts afresh if it does.
    fn watch(&self, watched: Watched<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (py, shared) = (self.args.py(), &self.recorder.session);
        let keys = watched.inputs.iter().flatten().map(|parts| key_of(&parts.storage));
        let mut watch = Watch::new(shared.clone(), keys.collect());
        watch.add_root(&self.forward.getattr(intern!(py, "function"))?);
        let started = Instant::now();
        let (results, watch) =
            self.op_by_op(Function::Transparent, || Ok(watch.run(py, || self.plainly())))?;
        let nanos = Some(Nanos(started.elapsed().as_nanos() as u64));
        let judge = |session: &mut _| self.judge(session, watched, watch, results.as_ref().ok());
        match (shared.with(py, judge), results) {
            (Ok(Some((attempt, writes))), Ok(_)) => {
                self.dispatch(Attempt { nanos, ..attempt }, writes)
            }
            (judged, results) => results.and_then(|results| judged.map(|_| results)),
        }
    }

    /// Returns how to record the call as one op, if it needs that and allows it.
    fn judge(
        &self,
        session: &mut Session<Torch>,
        watched: Watched<'py>,
        mut watch: Watch,
        results: Option<&Bound<'py, PyAny>>,
    ) -> SessionResult<Option<(Attempt, Vec<bool>)>> {
        let (is_opaque, is_compiled) = (watch.is_opaque(), watch.has_compiled_code);
        let mut exposed = std::mem::take(&mut watch.exposed);
        let growth = custom::growth_since(session, watched.start);
        if is_opaque || is_compiled {
            custom::disown_since(session, watched.start);
        }
        let whole = match results {
            None => Ok(None),
            Some(_) if is_compiled || !is_opaque => {
                let standing = if is_compiled { Standing::Compiled } else { Standing::Transparent };
                session.backend().standings.set(watched.key, standing);
                Ok(None)
            }
            Some(results) => self.as_one_op(session, watched, watch, results, &mut exposed),
        };
        if !matches!(whole, Ok(Some(_))) {
            exposed.into_iter().for_each(|key| forward::expose(session, key));
        }
        let (growth, mut whole) = (growth?, whole?);
        whole.iter_mut().for_each(|(attempt, _)| attempt.call.growth = growth);
        Ok(whole)
    }

    /// For a call that has launched a kernel. Adds the inputs that it has written to `exposed`.
    fn as_one_op(
        &self,
        session: &mut Session<Torch>,
        Watched { key, trial, inputs, has_object, .. }: Watched<'py>,
        watch: Watch,
        results: &Bound<'py, PyAny>,
        exposed: &mut Vec<StorageKey>,
    ) -> PyResult<Option<(Attempt, Vec<bool>)>> {
        let py = self.args.py();
        let mut outcome = trial.end(py, session, Some(watch), &self.attributes()?)?;
        // An input that comes back was probably written, even if it has not changed yet.
        let returned = self.storages_in(session, &results.get_item(0)?)?;
        let mut writes = vec![false; inputs.len()];
        for (index, parts) in inputs.iter().enumerate() {
            let Some(storage) = parts.as_ref().map(|it| key_of(&it.storage)) else { continue };
            writes[index] = outcome.known_writes.get(index) == Some(&true)
                || returned.contains(&storage)
                || outcome.changed.contains(&storage);
            if writes[index] {
                exposed.push(storage);
                outcome
                    .forbid((!custom::may_overwrite(session, storage)).then_some(Hazard::Writes));
            }
        }
        outcome.forbid(has_object.then_some(Hazard::TakesObject));
        outcome.settle(py, session.backend(), key, &writes);
        let Ok(conduct) = outcome.conduct else { return Ok(None) };
        let attempt = Attempt {
            call: CustomCall { key, is_function: true, ..CustomCall::default() },
            conduct: Some(conduct),
            results: Some(results.clone().unbind()),
            nanos: None,
            randomness: outcome.randomness,
        };
        Ok(Some((attempt, writes)))
    }

    fn storages_in(
        &self,
        session: &mut Session<Torch>,
        outputs: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<StorageKey>> {
        let mut keys = Vec::new();
        each_tensor(bindings(outputs.py())?, outputs, &mut |tensor| {
            keys.extend(session.backend().kinds.take_apart(tensor)?.map(|it| key_of(&it.storage)));
            Ok(())
        })?;
        Ok(keys)
    }

    /// The names of the Python attributes that its tensor arguments have.
    fn attributes(&self) -> PyResult<Vec<String>> {
        let (py, mut names) = (self.args.py(), Vec::new());
        each_tensor(bindings(py)?, self.args, &mut |tensor| {
            for name in attribute_of(tensor, intern!(py, "__dict__"))?.try_iter()? {
                names.push(name?.str()?.to_string());
            }
            Ok(())
        })?;
        Ok(names)
    }
}
