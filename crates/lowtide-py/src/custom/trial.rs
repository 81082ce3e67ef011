//! The watched run of a custom call, and the course of one that is dispatched as an op.

use std::sync::Arc;

use lowtide_budget::Session;
use lowtide_budget::custom::{self, CustomCall};
use lowtide_budget::forward::{self, Access};
use lowtide_tape::{Backend, StorageKey, has_checksum};
use lowtide_text::{Hazard, Note};
use lowtide_units::{Digest, Nanos};
use pyo3::prelude::*;

use super::standing::{Pure, Signer, Standing};
use super::state::{Conduct, State};
use super::watch::{self, Watch};
use crate::arguments::Arguments;
use crate::backend::{Checksum, Torch};
use crate::buffer::Buffer;
use crate::devices::Device;
use crate::dispatch::Invocation;
use crate::operators::Operator;
use crate::randomness::Randomness;
use crate::shared::SharedSession;
use crate::tensors::{Parts, bytes_of};
use crate::torch::bindings;

/// What a call finds as it begins, to be compared with what it leaves.
pub(super) struct Trial {
    key: Digest,
    /// What earlier calls have shown. While they are in doubt, this one's inputs are checksummed.
    standing: Standing,
    checksums: Vec<(Buffer, Checksum)>,
    /// Its own device, and then the host if that is another.
    generators: Vec<(Arc<Device>, Randomness)>,
}

/// What a trial has shown.
pub(super) struct Outcome {
    /// An error unless the call has done nothing but compute.
    pub conduct: Result<Conduct, Hazard>,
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
        let standing = backend.standings.get(key);
        let is_doubted = matches!(standing, Standing::Doubted(_));
        let mut checksums = Vec::new();
        for Parts { storage, layout } in inputs.filter(|_| is_doubted) {
            let buffer = Buffer::new(storage.clone(), bytes_of(storage)?, layout.kind.clone())?;
            let checksum = backend.checksum(&buffer)?;
            checksums.push((buffer, checksum));
        }
        let host = if device.is_cpu { None } else { backend.kinds.device(py, None)? };
        let capture =
            |it: Arc<Device>| Randomness::capture(py, &it, None, false).map(|own| (it, own));
        let generators = [device].into_iter().chain(host).map(capture).collect::<PyResult<_>>()?;
        Ok(Trial { key, standing, checksums, generators })
    }

    /// Whether earlier calls have shown that there is no Python to watch.
    fn is_native(&self) -> bool {
        matches!(&self.standing, Standing::Pure(pure) if pure.is_native)
    }

    /// A replay's tensors will lack `attributes`.
    pub fn end(
        self,
        py: Python<'_>,
        session: &mut Session<Torch>,
        watch: Option<Watch>,
        attributes: &[String],
    ) -> PyResult<Outcome> {
        let (mut changed, is_native) =
            (Vec::new(), watch.as_ref().is_none_or(|it| !it.has_user_code));
        bindings(py)?.python.after_launch.call0(py)?;
        for (buffer, before) in &self.checksums {
            if !has_checksum(session.backend(), buffer, before)? {
                changed.push(session.backend().key(buffer));
            }
        }
        let has_drawn = |(device, it): &(Arc<Device>, Randomness)| it.has_moved(py, device);
        let draws = self.generators.iter().map(has_drawn).collect::<PyResult<Vec<_>>>()?;
        let state = watch.map_or(Ok(Ok(State::default())), |it| it.into_state(py, attributes))?;
        let state = state.and_then(|state| match &self.standing {
            // A replay rewinds only one generator.
            _ if draws.get(1) == Some(&true) => Err(Hazard::DrawsTwice),
            Standing::Doubted(_) => Ok(state),
            Standing::Pure(known) if known.switches == state.switches(py) => Ok(state),
            // It may have run other kernels than before, and a later call has to show what those do.
            _ => Err(Hazard::IsUnclear),
        });
        let known_writes = match self.standing {
            Standing::Pure(known) => known.writes,
            _ => {
                custom::forget_proof(session, self.key);
                Vec::new()
            }
        };
        Ok(Outcome {
            conduct: state.map(|state| Conduct { state, draws: draws[0] }),
            randomness: self.generators.into_iter().next().map(|it| it.1).filter(|_| draws[0]),
            known_writes,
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

    /// Makes this the standing of calls with `key`.
    pub fn settle(&self, py: Python<'_>, backend: &mut Torch, key: Digest, writes: &[bool]) {
        match &self.conduct {
            Err(hazard) => backend.standings.doubt(key, hazard.clone()),
            Ok(Conduct { state, .. }) => {
                let (switches, is_native) = (state.switches(py), self.is_native);
                let pure = Pure { switches, writes: writes.to_vec(), is_native };
                backend.standings.set(key, Standing::Pure(pure));
            }
        }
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
    /// Present once the call has run, if it has done nothing but compute.
    pub conduct: Option<Conduct>,
    /// For a Function, which has run already: its results, its time, and its generator before.
    pub results: Option<Py<PyAny>>,
    pub nanos: Option<Nanos>,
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
        let call = CustomCall { key, ..CustomCall::default() };
        let attempt = Attempt { call, conduct: None, results: None, nanos: None, randomness: None };
        Ok((!signer.has_object && watch::is_possible(py)?).then_some(attempt))
    }

    /// Runs a custom op, which is `work` on `device`, and settles its conduct.
    pub fn run<'py>(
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
        let (results, watch) = match trial.is_native() {
            true => (work(), None),
            false => {
                let (results, watch) = Watch::new(shared.clone(), Vec::new()).run(py, work);
                (results, Some(watch))
            }
        };
        let results = results?;
        shared.with(py, |session| {
            let mut outcome = trial.end(py, session, watch, &[])?;
            outcome.forbid(outcome.changed.first().map(|_| Hazard::Writes));
            let draws_twice = outcome.randomness.is_some() && arguments.generator.is_some();
            outcome.forbid(draws_twice.then_some(Hazard::DrawsTwice));
            outcome.settle(py, session.backend(), key, &[]);
            self.conduct = outcome.conduct.ok();
            for key in outcome.changed {
                watch::note_kernel();
                forward::expose(session, key);
            }
            Ok(results)
        })
    }
}
