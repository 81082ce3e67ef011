//! Carries an allocator's refusals to the sessions that can free something.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use lowtide_budget::offloading;
use lowtide_budget::refusals::{self, Allocator};
use lowtide_hooks::{Answer, Refusal, Remedies, SegmentGuard, Tier};
use lowtide_units::Bytes;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::intern;
use pyo3::prelude::*;

use crate::devices::{Device, take_stream_switch};
use crate::interrupts::{put_off, uninterrupted};
use crate::offload;
use crate::shared::{SharedSession, in_destructor};
use crate::torch::bindings;

/// A step that is open on an accelerator.
struct OpenStep {
    session: Weak<SharedSession>,
    device: Device,
    cuda_index: Option<u8>,
    spare: Mutex<Option<Py<PyAny>>>,
}

/// Autograd's threads have no mode to say whose step they work for.
static OPEN_STEPS: Mutex<Vec<Weak<OpenStep>>> = Mutex::new(Vec::new());

thread_local!(static IS_RELIEVING: Cell<bool> = const { Cell::new(false) });

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open_steps() -> Vec<Arc<OpenStep>> {
    locked(&OPEN_STEPS).iter().filter_map(Weak::upgrade).collect()
}

/// The allocator of a `lowtide._torch.devices.Device`, for the step that `session` is opening.
pub fn allocator_of(
    device: &Bound<'_, PyAny>,
    session: &Arc<SharedSession>,
) -> PyResult<Option<Box<dyn Allocator<PyErr> + Send>>> {
    let cuda_index = device.getattr_opt("index")?.map(|it| it.extract()).transpose()?;
    let (session, device) = (Arc::downgrade(session), Device::new(device.clone())?);
    if device.is_cpu {
        return Ok(None);
    }
    let step = Arc::new(OpenStep { session, device, cuda_index, spare: Mutex::default() });
    let mut steps = locked(&OPEN_STEPS);
    steps.retain(|step| step.strong_count() > 0);
    steps.push(Arc::downgrade(&step));
    Ok(Some(Box::new(Registration(step, None))))
}

struct Registration(Arc<OpenStep>, Option<SegmentGuard>);

impl Allocator<PyErr> for Registration {
    fn is_refusal(&self, error: &PyErr) -> bool {
        Python::attach(|py| self.0.is_refusal(py, error))
    }

    fn hold_spare(&mut self, bytes: Bytes) -> PyResult<()> {
        if locked(&self.0.spare).is_some() {
            return Ok(());
        }
        Python::attach(|py| {
            if !self.0.device.is_capturing(py)? {
                let spare = self.0.device.call(py, "spare_room", (bytes.0,))?.unbind();
                *locked(&self.0.spare) = Some(spare);
            }
            Ok(())
        })
    }

    fn release_spare(&mut self) -> bool {
        self.0.release_spare()
    }

    fn release_cache(&mut self) -> PyResult<()> {
        Python::attach(|py| self.0.release_cache(py))
    }

    fn guard_segments(&mut self, smallest: Bytes) {
        self.1 = self.0.cuda_index.map(|index| SegmentGuard::new(index, smallest.0));
    }
}

impl OpenStep {
    fn is_refusal(&self, py: Python<'_>, error: &PyErr) -> bool {
        let ask = intern!(py, "is_refusal");
        // An interrupt would be lost with the error.
        let answer =
            uninterrupted(py, || self.device.object.call_method1(py, ask, (error.value(py),)));
        answer.and_then(|it| it.is_truthy(py)).unwrap_or(false)
    }

    fn release_spare(&self) -> bool {
        let spare = locked(&self.spare).take();
        spare.is_some()
    }

    fn release_cache(&self, py: Python<'_>) -> PyResult<()> {
        self.device.call(py, "release_segments", ()).map(drop)
    }

    fn is_in_use_here(&self) -> bool {
        self.session.upgrade().is_some_and(|session| session.is_reentered())
    }

    /// The tier that is to serve a request for which nothing could be freed.
    fn spill(&self, py: Python<'_>, device: u8, bytes: u64) -> Option<Tier> {
        let shared = self.session.upgrade().filter(|it| !it.is_broken())?;
        let ask = shared.with(py, |session| {
            let is_allowed = offloading::may_spill(session, Bytes(bytes));
            Ok(session.backend().outlet.upgrade().filter(|_| is_allowed))
        });
        ask.ok()??.tier(Some(device))
    }

    fn relieve(&self, py: Python<'_>, bytes: u64, attempt: u32) -> PyResult<bool> {
        let Some(shared) = self.session.upgrade().filter(|it| !it.is_broken()) else {
            return Ok(false);
        };
        if self.device.is_capturing(py)? {
            return Ok(false);
        }
        take_stream_switch();
        let relieve = || shared.with(py, |it| refusals::relieve(it, Bytes(bytes), attempt));
        let is_relieved = bindings(py)?.unseen(py, relieve);
        if take_stream_switch() {
            self.device.call(py, "resume_products", ())?;
        }
        is_relieved
    }
}

/// Runs `work` from inside an op, if it `is_wanted` or any step is open. PyTorch may have given up the interpreter's
/// lock beneath one of our own calls, and PyO3 would then take it for held.
#[allow(unsafe_code)]
fn in_allocator(is_wanted: bool, work: impl FnOnce(Python<'_>)) {
    let has_steps = locked(&OPEN_STEPS).iter().any(|step| step.strong_count() > 0);
    // SAFETY: the interpreter is running, and the lock is given back as it was found.
    unsafe {
        if (is_wanted || has_steps) && pyo3::ffi::Py_IsInitialized() != 0 {
            let state = pyo3::ffi::PyGILState_Ensure();
            in_destructor(work);
            pyo3::ffi::PyGILState_Release(state);
        }
    }
}

/// The hook's question.
fn on_refusal(Refusal { device, bytes, attempt }: Refusal) -> Answer {
    let (mut is_relieved, mut spill) = (false, None);
    offload::set_last_obstacle(None);
    let (own, standing) =
        (offload::spill_on_this_thread(device), offload::spill_outside_steps(device));
    in_allocator(own.is_some() || standing.is_some(), |py| {
        let steps = open_steps();
        // To wait for a session while using another could deadlock.
        let is_busy = IS_RELIEVING.get() || steps.iter().any(|step| step.is_in_use_here());
        let was_relieving = IS_RELIEVING.replace(true);
        for step in steps.iter().filter(|step| step.cuda_index == Some(device)) {
            let answer = match is_busy {
                true => Ok(step.release_spare()),
                false => uninterrupted(py, || step.relieve(py, bytes, attempt)),
            };
            match answer {
                Ok(answer) => is_relieved |= answer,
                Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => put_off(py, error),
                Err(error) if step.is_refusal(py, &error) => {}
                Err(error) => error.write_unraisable(py, None),
            }
        }
        let may_spill = || uninterrupted(py, || bindings(py)?.offload.may_spill(py));
        if !is_relieved && may_spill().unwrap_or(false) {
            spill = own.or_else(|| match steps.iter().find(|it| it.cuda_index == Some(device)) {
                Some(step) => (!is_busy).then(|| step.spill(py, device, bytes))?,
                None => standing,
            });
        }
        IS_RELIEVING.set(was_relieving);
    });
    if is_relieved { Answer::Retry } else { spill.map_or(Answer::Fail, Answer::Spill) }
}

fn release_cache(device: u8) {
    in_allocator(false, |py| {
        let step = open_steps().into_iter().find(|step| step.cuda_index == Some(device));
        if let Some(Err(error)) = step.map(|step| step.release_cache(py)) {
            error.write_unraisable(py, None);
        }
    });
}

/// Runs a forward op. If it `is_repeatable`, a refusal that no hook has answered is answered here.
pub fn insist<'py>(
    py: Python<'py>,
    session: &Arc<SharedSession>,
    is_repeatable: impl Fn() -> bool,
    run: impl Fn() -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut attempt = 0;
    loop {
        let error = match run() {
            Err(error) if is_repeatable() => error,
            result => return result,
        };
        let step = open_steps().into_iter().find(|it| it.session.as_ptr() == Arc::as_ptr(session));
        match step.filter(|step| step.is_refusal(py, &error)) {
            Some(step) if step.relieve(py, 0, attempt)? => attempt += 1,
            _ => return Err(error),
        }
    }
}

pub fn hook() -> bool {
    let lacks_room = offload::tell_of_obstacle;
    lowtide_hooks::hook_refusals(Remedies { relieve: on_refusal, lacks_room, release_cache })
        .is_ok()
}

/// Hooks the CUDA allocator's refusals. `allocate` is given a size, to prove that the hook is
/// reached. Returns whether it is.
#[pyfunction]
pub fn hook_refusals(allocate: &Bound<'_, PyAny>) -> PyResult<bool> {
    const PROBE: u64 = 777;
    if !hook() {
        return Ok(false);
    }
    allocate.call1((PROBE,))?;
    Ok(lowtide_hooks::last_request() == PROBE)
}
