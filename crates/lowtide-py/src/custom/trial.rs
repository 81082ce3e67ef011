//! The watched run of a custom call, and the course of one that is dispatched as an op.

use std::sync::Arc;

use lowtide_budget::Session;
use lowtide_budget::custom::{self, CustomCall};
use lowtide_budget::forward::{self, Access};
use lowtide_tape::{Backend, StorageKey, has_checksum};
use lowtide_text::{Hazard, Note};
use lowtide_units::Digest;
use pyo3::prelude::*;

use super::standing::{Conduct, Pure, Signer, Standing};
use super::watch::{self, Watch};
use crate::arguments::Arguments;
use crate::backend::{Buffer, Checksum, Torch};
use crate::devices::Device;
use crate::dispatch::Invocation;
use crate::operators::Operator;
use crate::randomness::Randomness;
use crate::shared::SharedSession;
use crate::tensors::{Parts, bytes_of};

/// What a call finds as it begins, to be compared with what it leaves.
pub(super) struct Trial {
    key: Digest,
    /// What earlier calls have shown, unless this one is to show it.
    known: Option<Pure>,
    checksums: Vec<(Buffer, Checksum)>,
    /// Its own device, and then the host if that is another.
    generators: Vec<(Arc<Device>, Randomness)>,
}

/// What a trial has shown.
pub(super) struct Outcome {
    /// An error unless the call has done nothing but compute.
    pub conduct: Result<Arc<Conduct>, Hazard>,
    /// Its generator as it was before.
    pub randomness: Option<Randomness>,
    /// For each argument, whether earlier calls wrote to it.
    pub known_writes: Vec<bool>,
    /// The inputs whose bytes it has changed.
    pub changed: Vec<StorageKey>,
    is_native: bool,
}

impl Trial {
    /// `inputs` are those that it is not known to write.
    pub fn begin<'a, 'py: 'a>(
        py: Python<'py>,
        session: &mut Session<Torch>,
        key: Digest,
        device: Arc<Device>,
        inputs: impl Iterator<Item = &'a Parts<'py>>,
    ) -> PyResult<Trial> {
        let backend = session.backend();
        let known =
            if let Standing::Pure(it) = backend.standings.get(key) { Some(it) } else { None };
        let mut checksums = Vec::new();
        for Parts { storage, layout } in inputs.filter(|_| known.is_none()) {
            let buffer = Buffer::new(storage.clone(), bytes_of(storage)?, layout.kind.clone())?;
            let checksum = backend.checksum(&buffer)?;
            checksums.push((buffer, checksum));
        }
        let host = if device.is_cpu { None } else { backend.kinds.device(py, None)? };
        let capture =
            |it: Arc<Device>| Randomness::capture(py, &it, None, false).map(|own| (it, own));
        let generators = [device].into_iter().chain(host).map(capture).collect::<PyResult<_>>()?;
        Ok(Trial { key, known, checksums, generators })
    }

    /// A replay's tensors will lack `attributes`.
    pub fn end(
        self,
        py: Python<'_>,
        session: &mut Session<Torch>,
        watch: Watch,
        attributes: &[String],
    ) -> PyResult<Outcome> {
        let (mut changed, is_native) = (Vec::new(), !watch.has_user_code);
        for (buffer, before) in &self.checksums {
            if !has_checksum(session.backend(), buffer, before)? {
                changed.push(session.backend().key(buffer));
            }
        }
        let has_drawn = |(device, it): &(Arc<Device>, Randomness)| it.has_moved(py, device);
        let draws = self.generators.iter().map(has_drawn).collect::<PyResult<Vec<_>>>()?;
        let state = watch.into_state(py, attributes)?.and_then(|state| match &self.known {
            // A replay rewinds only one generator.
            _ if draws.get(1) == Some(&true) => Err(Hazard::DrawsTwice),
            // With other switches it may run other kernels, and a later call has to show what those do.
            Some(known) if known.switches != state.switches(py) => Err(Hazard::ChangesState),
            _ => Ok(state),
        });
        if self.known.is_none() {
            custom::forget_proof(session, self.key);
        }
        Ok(Outcome {
            conduct: state.map(|state| Arc::new(Conduct { state, draws: draws[0] })),
            randomness: self.generators.into_iter().next().map(|it| it.1).filter(|_| draws[0]),
            known_writes: self.known.map(|it| it.writes).unwrap_or_default(),
            changed,
            is_native,
        })
    }
}

impl Outcome {
    /// Rules out a replay, if there is a `hazard`.
    pub fn forbid(&mut self, hazard: Option<Hazard>) {
        if let (Ok(_), Some(hazard)) = (&self.conduct, hazard) {
            self.conduct = Err(hazard);
        }
    }

    /// Makes this the standing of calls with `key`. Returns the conduct, if it allows a replay.
    pub fn settle(
        &self,
        py: Python<'_>,
        backend: &mut Torch,
        key: Digest,
        writes: &[bool],
    ) -> Option<Arc<Conduct>> {
        match &self.conduct {
            Err(hazard) => backend.standings.doubt(key, hazard.clone()),
            Ok(conduct) => {
                let pure = Pure {
                    conduct: Arc::downgrade(conduct),
                    _native: self.is_native.then(|| conduct.clone()),
                    switches: conduct.state.switches(py),
                    writes: writes.to_vec(),
                };
                backend.standings.set(key, Standing::Pure(pure));
            }
        }
        self.conduct.clone().ok()
    }
}

/// What earlier calls with `key` have shown, their proof included.
pub(super) fn standing_of(session: &mut Session<Torch>, key: Digest) -> Standing {
    match session.backend().standings.get(key) {
        Standing::Pure(_) if custom::is_refuted(session, key) => {
            Standing::Kept(Hazard::DoesNotRepeat)
        }
        standing => standing,
    }
}

/// A custom call that goes on record as one op, if all goes well.
pub struct Attempt {
    pub call: CustomCall,
    /// Unknown until the call has been watched, and gone if it does more than compute.
    pub conduct: Option<Arc<Conduct>>,
    /// If it [has run](CustomCall::has_run): its results, and its generator as it was before.
    pub results: Option<Py<PyAny>>,
    pub randomness: Option<Randomness>,
}

impl Attempt {
    /// `None` if this call of a custom op cannot be replayed.
    pub fn of_op(
        session: &mut Session<Torch>,
        operator: &Operator,
        invocation: &Invocation<'_, '_>,
    ) -> PyResult<Option<Attempt>> {
        let (py, mut signer) = (invocation.func.py(), Signer::new(operator.index, true));
        let keywords = invocation.kwargs.into_iter().flatten().map(|(_, value)| value);
        signer.add_all(&mut session.backend().kinds, invocation.args.iter().chain(keywords))?;
        let (key, standing) = (signer.key(), standing_of(session, signer.key()));
        if let Standing::Kept(hazard) = standing {
            session.note(Note::CustomKept(operator.name.clone(), hazard));
            return Ok(None);
        }
        let conduct = standing.conduct(py)?;
        let is_possible = !signer.has_object && (conduct.is_some() || watch::is_possible(py)?);
        let call = CustomCall { key, ..CustomCall::default() };
        Ok(is_possible.then_some(Attempt { call, conduct, results: None, randomness: None }))
    }

    pub fn may_draw(&self) -> bool {
        self.conduct.as_ref().is_none_or(|conduct| conduct.draws)
    }

    /// Runs the call, which is `work` on `device`, and settles its conduct.
    pub fn run<'py>(
        &mut self,
        py: Python<'py>,
        shared: &Arc<SharedSession>,
        (arguments, device): (&Arguments, Arc<Device>),
        work: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let key = self.call.key;
        let Some(conduct) = self.conduct.take() else {
            return self.run_watched(py, shared, (arguments, device), work);
        };
        let names = conduct.state.name_count(py)?;
        let results = work()?;
        if conduct.state.name_count(py)? == names && conduct.state.is_current(py)? {
            self.conduct = Some(conduct);
        } else {
            shared.with(py, |session| {
                Ok(session.backend().standings.doubt(key, Hazard::ChangesState))
            })?;
        }
        Ok(results)
    }

    fn run_watched<'py>(
        &mut self,
        py: Python<'py>,
        shared: &Arc<SharedSession>,
        (arguments, device): (&Arguments, Arc<Device>),
        work: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let key = self.call.key;
        let trial = shared.with(py, |session| {
            let mut inputs = Vec::new();
            for operand in arguments.operands.iter().filter(|it| it.access == Access::Read) {
                inputs.extend(session.backend().kinds.take_apart(operand.tensor.tensor.bind(py))?);
            }
            Ok(Trial::begin(py, session, key, device, inputs.iter())?)
        })?;
        let (results, watch) = Watch::new(shared.clone(), Vec::new()).run(py, work);
        let results = results?;
        shared.with(py, |session| {
            let mut outcome = trial.end(py, session, watch, &[])?;
            outcome.forbid(outcome.changed.first().map(|_| Hazard::Writes));
            let draws_twice = outcome.randomness.is_some() && arguments.generator.is_some();
            outcome.forbid(draws_twice.then_some(Hazard::DrawsTwice));
            self.conduct = outcome.settle(py, session.backend(), key, &[]);
            for key in outcome.changed {
                watch::note_kernel();
                forward::expose(session, key);
            }
            Ok(results)
        })
    }
}
