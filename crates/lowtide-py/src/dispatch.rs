//! The per-op hot path: what happens to each forward op under the dispatch mode.

use std::sync::Arc;
use std::time::Instant;

use lowtide_budget::custom::CustomCall;
use lowtide_budget::forward::{Access, Fresh, Operand, PendingOp, Ran};
use lowtide_budget::intent::{self, CallFacts, Interest, Question};
use lowtide_budget::{Session, Signature};
use lowtide_ops::{Kernels, OpClass, OpShapes, Replay, calls};
use lowtide_tape::Site;
use lowtide_units::{Bytes, Digest, Nanos};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;

use crate::arguments::Arguments;
use crate::backend::{Call, Made, Run, Torch, count_storage};
use crate::backend_state::BackendState;
use crate::buffer::Buffer;
use crate::custom::{Attempt, watch};
use crate::devices::Device;
use crate::errors::SessionResult;
use crate::norms;
use crate::offload;
use crate::operators::Operator;
use crate::randomness::Randomness;
use crate::recorder::Recorder;
use crate::refusals;
use crate::tensors::{Kind, base_of, bytes_of, each_tensor, is_parameter, key_of};
use crate::torch::{Bindings, bindings};

/// A host scalar that a device op reads is a constant, not a transfer.
const SCALAR_BYTES: Bytes = Bytes(16);

/// One call of an operator.
#[derive(Clone, Copy)]
pub struct Invocation<'a, 'py> {
    pub func: &'a Bound<'py, PyAny>,
    pub args: &'a Bound<'py, PyTuple>,
    pub kwargs: Option<&'a Bound<'py, PyDict>>,
}

/// An op that the session is waiting to hear about.
struct Recording {
    arguments: Arguments,
    pending: PendingOp,
    state: Option<BackendState>,
    /// Where it runs, if it is a custom call that may be replayed.
    attempted_on: Option<Arc<Device>>,
}

enum Course {
    /// Run it, and tell nobody.
    Pass,
    /// Likewise, but it may take memory to search for its kernel.
    PassSearch,
    /// The budget has to move to this device first.
    Relocate(Py<PyAny>),
    Record(Box<Recording>),
}

impl<'py> Invocation<'_, 'py> {
    /// `has_own_keys`: the dispatch keys are those that the op would have had without the mode.
    /// The forward of a custom Function comes with its `attempt`.
    pub fn dispatch(
        &self,
        recorder: &Recorder,
        operator: Arc<Operator>,
        has_own_keys: bool,
        mut attempt: Option<Attempt>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = self.func.py();
        let torch = bindings(py)?;
        let course = recorder.session.with(py, |session| {
            let course = self.before(torch, recorder, session, &operator, &mut attempt);
            recorder.standby.follow(py, session)?;
            let course = course?;
            if matches!(course, Course::Pass)
                && intent::may_autotune(session, &operator.rule)
                && torch.searches_for_kernels.call0(py)?.is_truthy(py)?
            {
                let kinds = &mut session.backend().kinds;
                let arguments = Arguments::new(kinds, &operator, self.args, self.kwargs, false)?;
                intent::set_autotuning(session, Some(arguments.work()))?;
                return Ok(Course::PassSearch);
            }
            Ok(course)
        })?;
        if let Course::Relocate(device) = course {
            recorder.relocate(py, device)?;
            return self.dispatch(recorder, operator, has_own_keys, attempt);
        }
        let first_results = attempt.as_mut().and_then(|it| it.results.take());
        let copies = match lowtide_hooks::in_tiers().total() > Bytes::ZERO {
            true => recorder.session.with(py, |it| offload::with_copies(it, &operator, self)),
            false => Ok(None),
        };
        let run = |is_simple| match (&first_results, &copies) {
            (Some(results), _) => Ok(results.bind(py).clone()),
            (None, Ok(None)) => self.run(torch, &operator, is_simple),
            (None, Ok(Some(args))) => Invocation { args, ..*self }.run(torch, &operator, is_simple),
            (None, Err(error)) => Err(error.clone_ref(py)),
        };
        let recording = match course {
            Course::Pass => return run(has_own_keys || operator.rule.class == OpClass::View),
            Course::PassSearch => {
                let result = run(false);
                return recorder
                    .session
                    .with(py, |it| intent::set_autotuning(it, None))
                    .and(result);
            }
            Course::Relocate(_) => unreachable!("the block has moved"),
            Course::Record(recording) => recording,
        };
        let is_real = |kind: &Kind| !kind.is_complex && !kind.is_neg;
        let is_simple = !operator.rule.may_conjugate
            && !recording.arguments.has_opaque
            && recording.arguments.operands.iter().all(|operand| is_real(&operand.tensor.kind));
        let started = Instant::now();
        let is_repeatable = || {
            let reads = |operand: &Operand<Torch>| operand.access == Access::Read;
            let Arguments { has_opaque, operands, .. } = &recording.arguments;
            !operator.rule.random && !has_opaque && operands.iter().all(reads)
        };
        let run = || run(has_own_keys || is_simple);
        let attempted = attempt.as_mut().filter(|it| !it.call.is_function);
        let result = match attempted.zip(recording.attempted_on.clone()) {
            _ if operator.is_aten => refusals::insist(py, &recorder.session, is_repeatable, run),
            None => watch::paused(run),
            Some((attempt, device)) => watch::paused(|| {
                attempt.run(py, &recorder.session, (&recording.arguments, device), run)
            }),
        };
        drop(copies);
        let nanos = attempt.as_ref().and_then(|it| it.nanos);
        let nanos = nanos.unwrap_or(Nanos(started.elapsed().as_nanos() as u64));
        recorder.session.with(py, |session| {
            let Recording { arguments, pending, mut state, .. } = *recording;
            if let Some(Attempt { conduct, .. }) = attempt {
                state = state.zip(conduct).map(|(state, conduct)| state.with_conduct(conduct));
            }
            let ran = result.as_ref().ok().map(|result| {
                let backend = session.backend();
                let ran = describe_run(torch, backend, operator, arguments, state, result, nanos)?;
                if pending.writes_values() { Ok(ran) } else { norms::keep_statistics(py, ran) }
            });
            match ran.transpose() {
                Ok(ran) => pending.finish(session, ran),
                Err(error) => pending.finish(session, None).and(Err(error.into())),
            }
        })?;
        result
    }

    fn run(
        &self,
        torch: &Bindings,
        operator: &Operator,
        is_simple: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = self.func.py();
        let run = || operator.call(self.args, self.kwargs);
        if is_simple { run() } else { torch.with_lazy_bits(py, run) }
    }

    fn before(
        &self,
        torch: &Bindings,
        recorder: &Recorder,
        session: &mut Session<Torch>,
        operator: &Operator,
        attempt: &mut Option<Attempt>,
    ) -> SessionResult<Course> {
        let py = self.func.py();
        let (has_grad, newest_node) = (|| torch.may_build_graph(py), || torch.newest_node(py));
        let may_begin = match intent::interest(session, &operator.rule, has_grad, newest_node)? {
            Interest::None => return Ok(Course::Pass),
            interest => interest == Interest::MayBegin,
        };
        let kinds = &mut session.backend().kinds;
        let arguments = Arguments::new(kinds, operator, self.args, self.kwargs, may_begin)?;
        if arguments.operands.iter().any(|it| it.access != Access::Read) && watch::is_in_launch() {
            return Ok(Course::Pass);
        }
        let (device, custom) = (None, attempt.as_ref().map(|it| it.call));
        let mut call = ReadCall { invocation: self, torch, operator, arguments, device, custom };
        if may_begin {
            if let Some(device) = main_device(&call.arguments).filter(|_| call.arguments.needs_grad)
                && recorder.settle_device(device.tag)
            {
                return Ok(Course::Relocate(device.object.clone_ref(py)));
            }
            if !intent::begin(session, &call)? {
                return Ok(Course::Pass);
            }
        }
        if operator.rule.needs_proof && attempt.is_none() && session.is_recording() {
            *attempt = Attempt::of_op(session, operator, self)?;
            call.custom = attempt.as_ref().map(|it| it.call);
        }
        let spared = intent::spare(session, &call, &call.arguments.operands)?;
        let intent = spared.map_or_else(|| intent::decide(session, &mut call), Ok)?;
        crate::makers::note_op(session, &intent, operator.rule.class, &call.arguments);
        // Making room may replay other ops, but leaves this state as it found it.
        let device = attempt.as_ref().and_then(|_| call.device.clone());
        let state = || call.state(session.backend(), attempt.as_mut());
        let state = intent.may_be_recorded().then(state).transpose()?;
        let estimate = |workspace| call.estimate(workspace);
        let pending = PendingOp::begin(session, intent, &call.arguments.operands, estimate)?;
        let state = state.flatten().filter(|_| pending.wants_call());
        // Those of a recorded op have been looked at as they were borrowed.
        if !pending.wants_call() && call.arguments.needs_grad {
            for Operand { key, tensor, .. } in &call.arguments.operands {
                if !tensor.kind.device.is_cpu && session.tape().store().value_at(*key).is_none() {
                    session.backend().update_hooks.look_at(&base_of(tensor.tensor.bind(py))?)?;
                }
            }
        }
        let (arguments, attempted_on) = (call.arguments, device.filter(|_| state.is_some()));
        Ok(Course::Record(Box::new(Recording { arguments, pending, state, attempted_on })))
    }
}

/// A call whose arguments have been read.
struct ReadCall<'a, 'py> {
    invocation: &'a Invocation<'a, 'py>,
    torch: &'a Bindings,
    operator: &'a Operator,
    arguments: Arguments,
    /// Where it runs, once that has been asked.
    device: Option<Arc<Device>>,
    custom: Option<CustomCall>,
}

impl intent::Call<Torch> for ReadCall<'_, '_> {
    fn facts(&self) -> CallFacts<'_> {
        let ReadCall { operator, arguments, .. } = self;
        CallFacts {
            name: &operator.name,
            rule: &operator.rule,
            is_aten: operator.is_aten,
            is_compiled: operator.is_compiled,
            custom: self.custom,
            work: arguments.work(),
            signature: Signature { structure: Digest(operator.signature), size: arguments.size },
            operands: arguments.operands.len(),
            is_on_cpu: main_device(arguments).map(|device| device.is_cpu),
            needs_grad: arguments.needs_grad,
            has_unrepeatable_argument: arguments.has_opaque || arguments.is_racy,
        }
    }

    fn ask(&self, question: Question) -> PyResult<bool> {
        let (py, torch) = (self.invocation.func.py(), self.torch);
        let asks = |question: &Py<PyAny>| question.call0(py)?.is_truthy(py);
        let first = self.arguments.operands.first().map(|operand| &operand.tensor);
        match question {
            Question::GradIsEnabled => torch.may_build_graph(py),
            Question::InCustomFunction => Ok(!asks(&torch.is_outside_function)?),
            Question::HooksAreOurs => Recorder::hooks_are_on_top(py),
            Question::ReadsParameter => {
                first.map_or(Ok(false), |it| is_parameter(torch, it.tensor.bind(py)))
            }
            Question::ReadsForeignMemory => first.map_or(Ok(false), |it| {
                Ok(!it.storage.call_method0(py, intern!(py, "resizable"))?.is_truthy(py)?)
            }),
            Question::Benchmarks => Ok(main_device(&self.arguments).is_some_and(|it| it.is_cuda)
                && asks(&torch.searches_for_kernels)?),
            Question::IsDeterministic => asks(&torch.is_deterministic),
            Question::CudnnIsDeterministic => asks(&torch.is_cudnn_deterministic),
            Question::IsCapturing => {
                self.device.as_ref().map_or(Ok(false), |it| it.is_capturing(py))
            }
            Question::FillsResult(offsets) => torch
                .helper(py, &torch.fills_its_result, (self.invocation.args, offsets))?
                .is_truthy(),
        }
    }

    fn site(&self, backend: &mut Torch) -> PyResult<(Site, bool)> {
        backend.sites.here(self.invocation.func.py(), self.operator.index)
    }

    fn newest_node(&self) -> PyResult<u64> {
        self.torch.newest_node(self.invocation.func.py())
    }

    fn exponent(&self) -> Option<f64> {
        self.invocation.args.get_item(1).ok()?.extract().ok()
    }

    fn kernels(&mut self, backend: &mut Torch) -> PyResult<Option<(Kernels, bool)>> {
        let (py, kwargs) = (self.invocation.func.py(), self.invocation.kwargs);
        let asked = kwargs.map(|kwargs| kwargs.get_item(intern!(py, "device"))).transpose()?;
        self.device =
            match (asked.flatten().filter(|it| !it.is_none()), main_device(&self.arguments)) {
                (None, Some(device)) => Some(device.clone()),
                (asked, _) => backend.kinds.device(py, asked)?,
            };
        let Some(Device { tag, is_cpu, is_rocm, .. }) = self.device.as_deref() else {
            return Ok(None);
        };
        let is_local = |operand: &Operand<Torch>| {
            operand.device == *tag
                || (operand.tensor.kind.device.is_cpu && operand.bytes <= SCALAR_BYTES)
        };
        let kernels = Kernels {
            is_cpu: *is_cpu,
            is_rocm: *is_rocm,
            is_transposed: self.arguments.is_transposed,
        };
        Ok(Some((kernels, self.arguments.operands.iter().all(is_local))))
    }
}

impl ReadCall<'_, '_> {
    /// The state in which the op is about to run.
    fn state(
        &mut self,
        backend: &mut Torch,
        attempt: Option<&mut Attempt>,
    ) -> PyResult<Option<BackendState>> {
        let (py, Operator { rule, is_aten, is_compiled, .. }) =
            (self.invocation.func.py(), self.operator);
        let Some(device) = self.device.take() else { return Ok(None) };
        let given = self.arguments.generator.as_ref();
        let capture = || Randomness::capture(py, &device, given, *is_aten || *is_compiled);
        let may_draw = attempt.is_some() || rule.random || given.is_some();
        let randomness = match attempt.filter(|it| it.call.is_function) {
            Some(attempt) => attempt.randomness.take(),
            None => may_draw.then(capture).transpose()?,
        };
        let is_light = rule.has_one_kernel;
        let is_typed = *is_aten && self.arguments.decide_dtype();
        backend.settings.capture(is_light, is_typed, randomness, device, py)
    }

    fn estimate(&self, workspace: Bytes) -> PyResult<Bytes> {
        let ReadCall { invocation, torch, operator, arguments, .. } = self;
        let (py, class, shapes) =
            (invocation.func.py(), operator.rule.class, arguments.template.shapes());
        let results = match class.result_bound(&shapes) {
            _ if !operator.rule.returns_fresh => Some(0),
            None if (operator.is_aten || class == OpClass::Fp8Matmul) && !arguments.has_opaque => {
                let call = (&operator.object, invocation.args, invocation.kwargs);
                torch.helper(py, &torch.result_bytes, call)?.extract()?
            }
            bound => bound,
        };
        let is_tuned = class != OpClass::Convolution
            || main_device(arguments).is_some_and(|device| !device.is_cpu)
            || torch.has_mkldnn.bind(py).call0()?.is_truthy()?;
        Ok(Bytes(class.cautious_growth(&shapes, results, workspace.0, is_tuned)))
    }
}

/// The accelerator among the operands' devices, or else the host.
fn main_device(arguments: &Arguments) -> Option<&Arc<Device>> {
    let devices = arguments.operands.iter().map(|operand| &operand.tensor.kind.device);
    devices.min_by_key(|device| device.is_cpu)
}

fn describe_run(
    torch: &Bindings,
    backend: &mut Torch,
    operator: Arc<Operator>,
    arguments: Arguments,
    state: Option<BackendState>,
    result: &Bound<'_, PyAny>,
    nanos: Nanos,
) -> PyResult<Ran<Torch>> {
    let py = result.py();
    let mut fresh = SmallVec::<[Fresh<Torch>; 2]>::new();
    let mut made = SmallVec::<[Made; 2]>::new();
    let (mut count, mut first) = (0, None);
    each_tensor(torch, result, &mut |tensor| {
        let index = count;
        count += 1;
        let Some(parts) = backend.kinds.take_apart(tensor)? else { return Ok(()) };
        // Whether a result is a view is decided by its storage, since schemas can be wrong.
        let key = key_of(&parts.storage);
        let is_known = arguments.operands.iter().any(|operand| operand.key == key)
            || fresh.iter().any(|other| other.buffer.storage.is(&parts.storage));
        if !is_known {
            if backend.counts_results {
                count_storage(&parts.storage)?;
            }
            let (bytes, kind) = (bytes_of(&parts.storage)?, &parts.layout.kind);
            // Padding is never written, so it would fail the checksum.
            let repeatable =
                parts.layout.covers(bytes) && calls::writes_whole_result(&operator.rule, index);
            made.push(Made { index, bytes, kind: kind.clone() });
            let buffer = Buffer::new(parts.storage, bytes, kind.clone())?;
            fresh.push(Fresh {
                buffer,
                bytes: Bytes(bytes),
                device: kind.device.tag,
                repeatable,
                is_boolean: kind.is_boolean,
                is_workspace: operator.rule.workspace == Some(index),
            });
        }
        first.get_or_insert(parts.layout);
        Ok(())
    })?;

    if operator.is_compiled && made.iter().any(|it| !it.kind.device.is_cpu) {
        let largest = fresh.iter().map(|it| it.bytes).max().unwrap_or_default();
        fresh
            .iter_mut()
            .for_each(|it| it.repeatable &= calls::writes_whole_compiled_result(it.bytes, largest));
    }

    let mut resized = false;
    for operand in arguments.operands.iter().filter(|operand| operand.access != Access::Read) {
        resized |= bytes_of(operand.tensor.storage.bind(py))? != operand.bytes.0;
    }
    let kind = first.as_ref().map(|layout| &layout.kind);
    let kind = kind.or(arguments.operands.first().map(|operand| &operand.tensor.kind)).cloned();
    let cost = match kind.as_ref().and_then(|kind| Some((kind.device.speeds?, kind))) {
        None => nanos,
        Some((speeds, _)) if operator.is_compiled || operator.rule.needs_proof => speeds
            .compiled_nanos(&arguments.template.shapes(), fresh.iter().map(|it| it.bytes).sum()),
        Some((speeds, kind)) => {
            let result = &first.as_ref().map(|layout| layout.shape.clone()).unwrap_or_default();
            let uses_tf32 =
                kind.item_bytes == 4 && kind.device.uses_tf32(py, operator.rule.class)?;
            let (inputs, is_transposed) = (&arguments.template.shapes(), arguments.is_transposed);
            speeds.op_nanos(&operator.rule, OpShapes { inputs, result, is_transposed, uses_tf32 })
        }
    };
    let keys = fresh.iter().map(|it| key_of(it.buffer.storage.bind(py)));
    watch::note_op(&operator, &arguments, keys, state.is_some());
    let writes = arguments.operands.iter().map(|it| it.access != Access::Read).collect();
    let state = state.map(|it| it.after_run(py)).transpose()?.flatten();
    if state.is_some() {
        let buffers = fresh.iter_mut().map(|it| &mut it.buffer);
        backend.vouch_for_workspace(py, &operator.rule, &made, buffers)?;
    }
    let digest = arguments.digest();
    let call = state.zip(kind).filter(|_| !resized).map(|(state, kind)| match made.first() {
        Some(made) if operator.rule.replay == Replay::Uninitialized => {
            Call::Allocate { bytes: made.bytes, kind }
        }
        _ => backend.call(
            py,
            digest,
            Run { operator, template: arguments.template, state, made, writes },
        ),
    });
    Ok(Ran { call, fresh, cost })
}
