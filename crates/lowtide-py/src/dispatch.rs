//! The per-op hot path: what happens to each forward op under the dispatch mode.

use std::sync::Arc;
use std::time::Instant;

use lowtide_report::Note;
use lowtide_tape::{
    Access, Fresh, Intent, Kernels, Mark, OpClass, OpShapes, Pending, Ran, Replay, Search, Tape,
    Values,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;

use crate::ambient::Ambient;
use crate::arguments::Arguments;
use crate::backend::{Buffer, Call, Made, Torch, count_storage};
use crate::devices::Device;
use crate::errors::TapeResult;
use crate::operators::Operator;
use crate::randomness::Randomness;
use crate::recorder::Recorder;
use crate::tensors::{Kind, bytes_of, each_tensor, key_of};
use crate::torch::{Bindings, bindings};

/// A host scalar that a device op reads is a constant, not a transfer.
const SCALAR_BYTES: u64 = 16;

/// A compiled region's result is small if the largest is this many times its size.
const SMALL_RESULT: u64 = 24;

/// One call of an operator.
pub struct Invocation<'a, 'py> {
    pub func: &'a Bound<'py, PyAny>,
    pub args: &'a Bound<'py, PyTuple>,
    pub kwargs: Option<&'a Bound<'py, PyDict>>,
}

/// An op that the tape is waiting to hear about.
struct Watched {
    arguments: Arguments,
    pending: Pending,
    ambient: Option<Ambient>,
}

enum Course {
    /// Run it, and tell nobody.
    Pass,
    /// Likewise, but it may take memory to search for its kernel.
    PassSearch,
    /// The budget has to move to this device first.
    Relocate(Py<PyAny>),
    Watch(Box<Watched>),
}

impl<'py> Invocation<'_, 'py> {
    /// `has_own_keys`: the dispatch keys are those that the op would have had without the mode.
    pub fn dispatch(
        &self,
        recorder: &Recorder,
        operator: Arc<Operator>,
        has_own_keys: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = self.func.py();
        let torch = bindings(py)?;
        let course = recorder.tape.with(py, |tape| {
            let course = self.before(torch, recorder, tape, &operator)?;
            if matches!(course, Course::Pass)
                && operator.rule.convolves
                && tape.is_on_accelerator()
                && torch.searches_for_kernels.call0(py)?.is_truthy(py)?
            {
                let kinds = &mut tape.backend().kinds;
                let arguments = Arguments::new(kinds, &operator, self.args, self.kwargs, false)?;
                tape.set_searching(Some(arguments.signature()))?;
                return Ok(Course::PassSearch);
            }
            Ok(course)
        })?;
        let watched = match course {
            Course::Pass => {
                return self.run(
                    torch,
                    &operator,
                    has_own_keys || operator.rule.class == OpClass::View,
                );
            }
            Course::PassSearch => {
                let result = self.run(torch, &operator, false);
                return recorder.tape.with(py, |tape| tape.set_searching(None)).and(result);
            }
            Course::Relocate(device) => {
                recorder.relocate(py, device)?;
                return self.dispatch(recorder, operator, has_own_keys);
            }
            Course::Watch(watched) => watched,
        };
        let is_real = |kind: &Kind| !kind.is_complex && !kind.is_neg;
        let is_simple = !operator.rule.may_conjugate
            && !watched.arguments.has_opaque
            && watched.arguments.operands.iter().all(|operand| is_real(&operand.tensor.kind));
        let started = Instant::now();
        let result = self.run(torch, &operator, has_own_keys || is_simple);
        let nanos = started.elapsed().as_nanos() as u64;
        recorder.tape.with(py, |tape| {
            let Watched { arguments, pending, ambient } = *watched;
            let ran = result.as_ref().ok().map(|result| {
                describe_run(torch, tape.backend(), operator, arguments, ambient, result, nanos)
            });
            match ran.transpose() {
                Ok(ran) => tape.after_op(pending, ran),
                Err(error) => tape.after_op(pending, None).and(Err(error.into())),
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
        tape: &mut Tape<Torch>,
        operator: &Operator,
    ) -> TapeResult<Course> {
        let py = self.func.py();
        let rule = &operator.rule;
        if rule.class == OpClass::View || tape.keeps_coasting()? {
            return Ok(Course::Pass);
        }
        let may_pass = tape.is_idle() && !tape.backend().counts_results;
        let may_start = !tape.is_recording() && torch.may_build_graph(py)?;
        if may_pass && !may_start {
            return Ok(Course::Pass);
        }
        let arguments =
            Arguments::new(&mut tape.backend().kinds, operator, self.args, self.kwargs, may_start)?;
        let mark = Mark { structure: operator.signature, size: arguments.size };
        if may_start && arguments.needs_grad {
            if let Some(device) = main_device(&arguments)
                && recorder.settle_device(device.tag)
            {
                return Ok(Course::Relocate(device.object.clone_ref(py)));
            }
            if tape.begin_coasting(mark)? {
                return Ok(Course::Pass);
            }
            tape.start_recording()?;
        } else if may_pass {
            return Ok(Course::Pass);
        }

        let mut intent = Intent {
            signature: arguments.signature(),
            mark,
            values: if rule.values == Values::Mapped && arguments.operands.len() > 1 {
                Values::Any
            } else {
                rule.values
            },
            blank: rule.replay == Replay::Blank,
            returns_fresh: rule.returns_fresh,
            data_dependent: rule.data_dependent,
            compiled: operator.is_compiled,
            search: search_of(torch, py, operator, &arguments)?,
            ..Intent::default()
        };
        let mut ambient = None;
        if tape.is_recording() {
            let (site, is_compiled) = tape.backend().sites.here(py, operator.index)?;
            let in_function = !torch.is_outside_function.call0(py)?.is_truthy(py)?;
            intent.site = site;
            intent.is_no_grad = !torch.may_build_graph(py)?;
            intent.is_constant = !arguments.needs_grad && !in_function;
            if tape.in_chunks() && self.mixes_rows(operator, &arguments)? {
                tape.backend().batch_norm.get_or_insert(site);
            }
            intent.casts_weight = operator.name == "aten._to_copy.default"
                && arguments.needs_grad
                && arguments.operands[0]
                    .tensor
                    .tensor
                    .bind(py)
                    .get_type()
                    .is(&torch.parameter_type);
            // These only improve estimates of backward, which a measured step does not need.
            if tape.in_block() && !tape.follows_plan() {
                intent.node = torch.newest_node(py)?;
                intent.hidden = in_function || is_compiled || !recorder.hooks_are_on_top(py)?;
            }
            if tape.is_lossy() {
                intent.node = torch.newest_node(py)?;
                intent.tolerates_rounding =
                    Some(!in_function && !is_compiled && self.tolerates_rounding(operator));
            }
            // Compiled code and custom Functions may write into results through raw pointers. On the
            // host a checksum shows whether they did. Elsewhere it would come too late to avoid an
            // error, so only a checkpoint region takes that risk, and not for likely buffers.
            intent.watched = in_function
                && !operator.is_compiled
                && main_device(&arguments).is_some_and(|it| it.is_cpu);
            let is_safe = !in_function || intent.watched || (tape.in_region() && !rule.prepares);
            // Autograd wraps even a trusted custom op in a Function.
            if (intent.search != Search::Yes || tape.replays_searches())
                && (!operator.is_aten
                    || (is_safe
                        && !is_compiled
                        && !copies_foreign_memory(py, operator, &arguments)?))
            {
                ambient = self.ambient(torch, tape, operator, &arguments)?;
                intent.replayable = ambient.is_some();
            }
            // Triton's trials begin with an `empty`, which has no tensor among its arguments.
            if main_device(&arguments).map_or(tape.is_on_accelerator(), |device| !device.is_cpu) {
                if in_function || is_compiled || !operator.is_aten {
                    intent.search = intent.search.max(Search::Perhaps);
                }
                intent.is_thread_bound = rule.is_thread_bound;
            }
        }
        let workspace = tape.workspace();
        let estimate = |_: &mut Torch| self.estimate(torch, operator, &arguments, workspace);
        let pending = tape.before_op(intent, &arguments.operands, estimate)?;
        let ambient = ambient.filter(|_| pending.wants_call());
        Ok(Course::Watch(Box::new(Watched { arguments, pending, ambient })))
    }

    /// Whether it is a batch norm in training mode. Instance norm is one too, on a batch of 1.
    fn mixes_rows(&self, operator: &Operator, arguments: &Arguments) -> PyResult<bool> {
        let Some(switch) = operator.rule.training_switch else { return Ok(false) };
        let rows = arguments.template.shapes().first().and_then(|it| it.sizes.first().copied());
        Ok(rows > Some(1) && self.args.get_item(switch).map_or(Ok(false), |it| it.is_truthy())?)
    }

    /// The derivative of a power below one divides by what was saved.
    fn tolerates_rounding(&self, operator: &Operator) -> bool {
        let exponent = || self.args.get_item(1).ok()?.extract::<f64>().ok();
        let is_mild = || operator.name.ends_with(".Tensor_Scalar") && exponent() >= Some(1.0);
        operator.rule.tolerates_rounding && (!operator.name.starts_with("aten.pow") || is_mild())
    }

    /// The state in which the op is about to run; `None` if it could not run again anyway.
    fn ambient(
        &self,
        torch: &Bindings,
        tape: &mut Tape<Torch>,
        operator: &Operator,
        arguments: &Arguments,
    ) -> PyResult<Option<Ambient>> {
        let py = self.func.py();
        let rule = &operator.rule;
        if rule.replay == Replay::Never || arguments.has_opaque || arguments.is_racy {
            return Ok(None);
        }
        let asked = self.kwargs.map(|kwargs| kwargs.get_item(intern!(py, "device"))).transpose()?;
        let device = match (asked.flatten().filter(|it| !it.is_none()), main_device(arguments)) {
            (None, Some(device)) => Some(device.clone()),
            (asked, _) => tape.backend().kinds.device(py, asked)?,
        };
        let Some(device) = device else { return Ok(None) };
        // A transfer's source is often a staging buffer that is about to be filled again.
        let is_local = |operand: &lowtide_tape::Operand<Torch>| {
            operand.device == device.tag
                || (operand.tensor.kind.device.is_cpu && operand.bytes <= SCALAR_BYTES)
        };
        if (rule.replay != Replay::Blank && !arguments.operands.iter().all(is_local))
            || !self.repeats(torch, tape, &device, operator, arguments)?
        {
            return Ok(None);
        }
        let (given, is_atens) =
            (arguments.generator.as_ref(), operator.is_aten || operator.is_compiled);
        let capture = || Randomness::capture(py, &device, given, is_atens);
        let randomness = (rule.random || given.is_some()).then(capture).transpose()?;
        let is_light = matches!(rule.class, OpClass::Pointwise | OpClass::Lookup)
            || rule.replay == Replay::Blank;
        let is_typed = operator.is_aten && arguments.decide_dtype();
        tape.backend().settings.capture(is_light, is_typed, randomness, device, py)
    }

    /// Whether the kernels that `device` is about to run would give the same bytes in backward.
    fn repeats(
        &self,
        torch: &Bindings,
        tape: &mut Tape<Torch>,
        device: &Device,
        operator: &Operator,
        arguments: &Arguments,
    ) -> PyResult<bool> {
        let (py, rule) = (self.func.py(), &operator.rule);
        if device.is_capturing(py)? {
            tape.note(Note::Captured);
            return Ok(false);
        }
        if let Some(index) = rule.group_offsets.filter(|_| device.is_cpu) {
            return torch.helper(py, &torch.fills_its_result, (self.args, index))?.is_truthy();
        }
        let Device { is_cpu, is_rocm, .. } = *device;
        let kernels = Kernels { is_cpu, is_rocm, is_transposed: arguments.is_transposed };
        rule.repeats_on(kernels, || {
            let asks = |question: &Py<PyAny>| question.call0(py)?.is_truthy(py);
            let is_cudnn = rule.class == OpClass::Convolution && !is_rocm;
            let is_on = asks(&torch.is_deterministic)?
                || (is_cudnn && asks(&torch.is_cudnn_deterministic)?);
            if !is_on {
                tape.note(Note::AtomicKernels);
            }
            Ok(is_on)
        })
    }

    fn estimate(
        &self,
        torch: &Bindings,
        operator: &Operator,
        arguments: &Arguments,
        workspace: u64,
    ) -> PyResult<u64> {
        let (class, shapes) = (operator.rule.class, arguments.template.shapes());
        let results = match class.result_bound(&shapes) {
            _ if !operator.rule.returns_fresh => Some(0),
            None if (operator.is_aten || class == OpClass::Fp8Matmul) && !arguments.has_opaque => {
                let call = (&operator.object, self.args, self.kwargs);
                torch.helper(self.func.py(), &torch.result_bytes, call)?.extract()?
            }
            bound => bound,
        };
        let is_tuned = class != OpClass::Convolution
            || main_device(arguments).is_some_and(|device| !device.is_cpu)
            || torch.has_mkldnn.bind(self.func.py()).call0()?.is_truthy()?;
        Ok(class.cautious_growth(&shapes, results, workspace, is_tuned))
    }
}

/// Whether the op is sure to pick among cuDNN's or MIOpen's kernels by timing them.
fn search_of(
    torch: &Bindings,
    py: Python<'_>,
    operator: &Operator,
    arguments: &Arguments,
) -> PyResult<Search> {
    let searches = operator.rule.convolves
        && main_device(arguments).is_some_and(|device| device.is_cuda)
        && torch.searches_for_kernels.call0(py)?.is_truthy(py)?;
    Ok(if searches { Search::Yes } else { Search::No })
}

/// `torch.tensor(array)` copies so that the array can be filled again.
fn copies_foreign_memory(
    py: Python<'_>,
    operator: &Operator,
    arguments: &Arguments,
) -> PyResult<bool> {
    let [source] = &arguments.operands[..] else { return Ok(false) };
    Ok(operator.rule.prepares
        && !source.tensor.tensor.bind(py).get_type().is(&bindings(py)?.parameter_type)
        && !source.tensor.storage.call_method0(py, intern!(py, "resizable"))?.is_truthy(py)?)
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
    ambient: Option<Ambient>,
    result: &Bound<'_, PyAny>,
    nanos: u64,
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
            let repeatable = parts.layout.covers(bytes)
                && (index == 0 || operator.rule.replay != Replay::FirstResult);
            made.push(Made { index, bytes, kind: kind.clone() });
            let buffer = Buffer::new(parts.storage, bytes, kind.clone())?;
            fresh.push(Fresh {
                buffer,
                bytes,
                device: kind.device.tag,
                repeatable,
                is_boolean: kind.is_boolean,
            });
        }
        first.get_or_insert(parts.layout);
        Ok(())
    })?;

    if operator.is_compiled && made.iter().any(|it| !it.kind.device.is_cpu) {
        // Among the small results are fused attention's seeds and row sums, partly never written.
        let largest = fresh.iter().map(|it| it.bytes).max().unwrap_or(0);
        fresh.iter_mut().for_each(|it| it.repeatable &= it.bytes > largest / SMALL_RESULT);
    }

    let mut resized = false;
    for operand in arguments.operands.iter().filter(|operand| operand.access != Access::Read) {
        resized |= bytes_of(operand.tensor.storage.bind(py))? != operand.bytes;
    }
    let kind = first.as_ref().map(|layout| &layout.kind);
    let kind = kind.or(arguments.operands.first().map(|operand| &operand.tensor.kind)).cloned();
    let cost = match kind.as_ref().and_then(|kind| Some((kind.device.speeds?, kind))) {
        None => nanos,
        Some((speeds, _)) if operator.is_compiled => speeds
            .compiled_nanos(&arguments.template.shapes(), fresh.iter().map(|it| it.bytes).sum()),
        Some((speeds, kind)) => {
            let result = &first.as_ref().map(|layout| layout.shape.clone()).unwrap_or_default();
            let uses_tf32 =
                kind.item_bytes == 4 && kind.device.uses_tf32(py, operator.rule.class)?;
            let (inputs, is_transposed) = (&arguments.template.shapes(), arguments.is_transposed);
            speeds.op_nanos(&operator.rule, OpShapes { inputs, result, is_transposed, uses_tf32 })
        }
    };
    let writes = arguments.operands.iter().map(|it| it.access != Access::Read).collect();
    let ambient = ambient.map(|it| it.after_run(py)).transpose()?.flatten();
    let call = ambient.zip(kind).filter(|_| !resized).map(|(ambient, kind)| match made.first() {
        Some(made) if operator.rule.replay == Replay::Blank => {
            Call::Allocate { bytes: made.bytes, kind }
        }
        _ => Call::Run { operator, template: arguments.template, ambient, made, writes },
    });
    Ok(Ran { call, fresh, cost })
}
