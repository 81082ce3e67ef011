//! The forward of a custom Function: op by op if the dispatcher sees all that it does, and otherwise
//! as one op.

use std::sync::Arc;

use lowtide_budget::custom::{self, CustomCall, Function};
use lowtide_budget::{Session, forward};
use lowtide_plan::Position;
use lowtide_tape::StorageKey;
use lowtide_units::Digest;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::standing::{Conduct, Signer, Standing};
use super::trial::{Attempt, Trial};
use super::watch::{self, Watch};
use crate::backend::Torch;
use crate::dispatch::Invocation;
use crate::errors::SessionResult;
use crate::guard::within;
use crate::recorder::Recorder;
use crate::tensors::{Parts, attribute_of, each_tensor, is_tensor, key_of};
use crate::torch::bindings;

/// One call. `forward` is a `lowtide._engine.forwards.Forward`.
pub struct FunctionCall<'a, 'py> {
    pub recorder: &'a Recorder,
    pub forward: &'a Bound<'py, PyAny>,
    pub args: &'a Bound<'py, PyTuple>,
}

enum Course<'py> {
    OpByOp(Function),
    Whole(Digest, Arc<Conduct>, Vec<bool>),
    Watched(Box<Watched<'py>>),
}

struct Watched<'py> {
    key: Digest,
    trial: Trial,
    start: Position,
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
            Course::Whole(key, conduct, writes) => {
                let call = CustomCall { key, is_function: true, has_run: false };
                let conduct = Some(conduct);
                self.dispatch(Attempt { call, conduct, results: None, randomness: None }, writes)
            }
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
        let standing = session.backend().standings.get(key);
        match (standing.conduct(py)?.filter(|_| !has_object), standing) {
            (_, Standing::Settled(function)) => return Ok(Course::OpByOp(function)),
            (_, Standing::Pure(_)) if custom::is_refuted(session, key) => {
                return Ok(Course::OpByOp(Function::Opaque));
            }
            (Some(conduct), Standing::Pure(pure)) => {
                return Ok(Course::Whole(key, conduct, pure.writes));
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
        let start = custom::position(session);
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
        within(unrecorded, || invocation.dispatch(self.recorder, operator, true, Some(attempt)))
    }

    /// Records it op by op, in the hope that it calls no kernel, and starts afresh if it does.
    fn watch(&self, watched: Watched<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (py, shared) = (self.args.py(), &self.recorder.session);
        let keys = watched.inputs.iter().flatten().map(|parts| key_of(&parts.storage));
        let mut watch = Watch::new(shared.clone(), keys.collect());
        watch.add_root(&self.forward.getattr(intern!(py, "function"))?);
        let (results, watch) =
            self.op_by_op(Function::Transparent, || Ok(watch.run(py, || self.plainly())))?;
        let judge = |session: &mut _| self.judge(session, watched, watch, results.as_ref().ok());
        match (shared.with(py, judge), results) {
            (Ok(Some((attempt, writes))), Ok(_)) => self.dispatch(attempt, writes),
            (judged, results) => results.and_then(|results| judged.map(|_| results)),
        }
    }

    /// Returns how to record the call as one op, if it needs that and allows it.
    fn judge(
        &self,
        session: &mut Session<Torch>,
        Watched { key, trial, start, inputs, has_object }: Watched<'py>,
        mut watch: Watch,
        results: Option<&Bound<'py, PyAny>>,
    ) -> SessionResult<Option<(Attempt, Vec<bool>)>> {
        let py = self.args.py();
        let (is_opaque, is_compiled) = (watch.is_opaque(), watch.has_compiled_code);
        let mut exposed = std::mem::take(&mut watch.exposed);
        if is_opaque || is_compiled {
            custom::disown_since(session, start);
        }
        let mut whole = None;
        match results {
            None => {}
            Some(_) if is_compiled || !is_opaque => {
                let function = if is_compiled { Function::Unknown } else { Function::Transparent };
                session.backend().standings.set(key, Standing::Settled(function));
            }
            Some(results) => {
                let outcome = trial.end(py, session, watch, &self.attributes()?)?;
                // An input that comes back was probably written, even if it has not changed yet.
                let mut written = self.storages_in(session, &results.get_item(0)?)?;
                written.extend(&outcome.changed);
                let keys = inputs.iter().map(|it| it.as_ref().map(|parts| key_of(&parts.storage)));
                let writes = keys.clone().enumerate().map(|(index, key)| {
                    outcome.known_writes.get(index) == Some(&true)
                        || key.is_some_and(|key| written.contains(&key))
                });
                let writes: Vec<_> = writes.collect();
                let written: Vec<_> =
                    keys.zip(&writes).filter_map(|(key, &is)| key.filter(|_| is)).collect();
                let is_sound =
                    !has_object && written.iter().all(|&key| custom::may_overwrite(session, key));
                exposed.extend(written);
                match outcome.standing(py, writes.clone()).filter(|_| is_sound) {
                    None => session.backend().standings.doubt(key),
                    Some(standing) => {
                        session.backend().standings.set(key, standing);
                        let call = CustomCall { key, is_function: true, has_run: true };
                        let (conduct, randomness) = (outcome.conduct, outcome.randomness);
                        let results = Some(results.clone().unbind());
                        whole = Some((Attempt { call, conduct, results, randomness }, writes));
                    }
                }
            }
        }
        if whole.is_none() {
            exposed.into_iter().for_each(|key| forward::expose(session, key));
        }
        Ok(whole)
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
