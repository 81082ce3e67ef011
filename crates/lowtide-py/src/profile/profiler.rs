//! The open profiles, and the listener that feeds them the allocators' journal.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use lowtide_hooks::journal::{self, Change, Moment};
use lowtide_profile::{Entry, refine};
use lowtide_timeline::{Device, DeviceKind, NameId, from_bytes};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use super::budgets::is_replaying;
use super::observer::Observer;
use super::recording::Recording;
use super::stack::Probes;
use crate::shared::in_destructor;

type Observers = Vec<(u64, Observer)>;

static OPEN: Mutex<Observers> = Mutex::new(Vec::new());

/// Makes PyTorch's ops call the listener. Returns false where that is impossible.
#[pyfunction]
pub fn hook_ops() -> bool {
    lowtide_hooks::hook_interpreter_lock().is_ok()
}

/// Runs `work` on the open profiles, once they have read the journal.
fn with_open<T>(py: Python<'_>, work: impl FnOnce(&mut Observers) -> PyResult<T>) -> PyResult<T> {
    let mut open = OPEN.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
    let run = AssertUnwindSafe(|| {
        deliver(&mut open, journal::take());
        work(&mut open)
    });
    catch_unwind(run).unwrap_or_else(|_| {
        Err(PyRuntimeError::new_err("internal error in lowtide.profile\nhelp: please report this"))
    })
}

fn deliver(open: &mut Observers, entries: Vec<journal::Entry>) {
    for journal::Entry { at, device, thread, change } in entries {
        let device = match device {
            lowtide_hooks::Device::Cpu => Device::default(),
            lowtide_hooks::Device::Cuda(it) => Device { kind: DeviceKind::Cuda, index: it.into() },
        };
        for (_, observer) in open.iter_mut() {
            observer.profile.record(Entry { at, device, thread, change });
        }
    }
}

fn listen(moment: Moment) {
    let (since, has_run) = match moment {
        Moment::BeforeOp => (0, false),
        Moment::AfterOp(since) => (since, true),
    };
    if !is_replaying() {
        tell(|py, observer| observer.claim(py, since, has_run, NameId::default()).map(drop));
    }
}

/// Hands `news` each open profile, unless the profiler's own work has led here.
pub(super) fn tell_open(news: impl Fn(Python<'_>, &mut Observer) -> PyResult<()>) {
    if journal::is_open() {
        journal::muted(|| tell(news));
    }
}

fn tell(news: impl Fn(Python<'_>, &mut Observer) -> PyResult<()>) {
    in_destructor(|py| {
        let heard = with_open(py, |open| open.iter_mut().try_for_each(|it| news(py, &mut it.1)));
        heard.unwrap_or_else(raise_soon);
    });
}

/// The listener has no caller to raise to, but a Ctrl-C that lands in it must not be lost.
#[allow(unsafe_code)]
fn raise_soon(error: PyErr) {
    static ERROR: Mutex<Option<PyErr>> = Mutex::new(None);
    extern "C" fn raise(_: *mut std::ffi::c_void) -> std::ffi::c_int {
        let error = ERROR.lock().unwrap_or_else(PoisonError::into_inner).take();
        error.and_then(|error| Python::try_attach(|py| error.restore(py))).map_or(0, |()| -1)
    }
    let _earlier = ERROR.lock().unwrap_or_else(PoisonError::into_inner).replace(error);
    // SAFETY: `raise` ignores its argument, and lives as long as the process.
    unsafe { pyo3::ffi::Py_AddPendingCall(Some(raise), std::ptr::null_mut()) };
}

fn parse(device: &str) -> PyResult<Device> {
    Device::parse(device).ok_or_else(|| PyValueError::new_err(format!("unknown device {device}")))
}

/// One `lowtide.profile()`, from when it is made until `close`.
#[pyclass(frozen, module = "lowtide._native.profile")]
pub struct Profiler(u64);

impl Profiler {
    /// Does nothing once closed, or in a finalizer that the profiler's own work has set off.
    fn with<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Observer) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        let find = |open: &mut Observers| {
            open.iter_mut().find(|it| it.0 == self.0).map(|it| work(&mut it.1)).transpose()
        };
        journal::muted(|| with_open(py, find)).unwrap_or(Ok(None))
    }

    fn edit(&self, py: Python<'_>, work: impl FnOnce(&mut Observer)) -> PyResult<()> {
        let edit = |observer: &mut Observer| {
            work(observer);
            Ok(())
        };
        self.with(py, edit).map(drop)
    }
}

#[pymethods]
impl Profiler {
    #[new]
    fn new(py: Python<'_>, probes: Probes) -> PyResult<Profiler> {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let (number, mut observer) = (NUMBERS.fetch_add(1, Relaxed), Observer::new(py, probes)?);
        let join = |open: &mut Observers| {
            let (earlier, mut blocks) = journal::open(listen);
            deliver(open, earlier);
            blocks.sort_unstable();
            observer.profile.open(Device::default(), &blocks, 0);
            open.push((number, observer));
            Ok(())
        };
        journal::muted(|| with_open(py, join)).transpose()?;
        Ok(Profiler(number))
    }

    /// Counts what `device` holds already: blocks by address and size, and its reserve.
    fn open(
        &self,
        py: Python<'_>,
        device: &str,
        blocks: Vec<(u64, u64)>,
        reserved: u64,
    ) -> PyResult<()> {
        let device = parse(device)?;
        self.edit(py, |observer| observer.profile.open(device, &blocks, reserved))
    }

    /// All that has been reported so far was there before recording began.
    fn end_opening(&self, py: Python<'_>) -> PyResult<()> {
        self.edit(py, |observer| observer.profile.end_opening())
    }

    /// Names the tensors of a module, an optimizer or a list.
    fn inspect(&self, holder: &Bound<'_, PyAny>) -> PyResult<()> {
        // A forked child has its parent's profiles, and perhaps their lock.
        if !journal::is_open() {
            return Ok(());
        }
        self.with(holder.py(), |observer| observer.inspect(holder)).map(drop)
    }

    /// Where no hook reports it: a block has come, or with no `bytes`, gone.
    fn report(&self, py: Python<'_>, device: &str, address: u64, bytes: u64) -> PyResult<()> {
        let change = match bytes {
            0 => Change::Free { address },
            _ => Change::Alloc { address, bytes, serial: journal::new_serial() },
        };
        let device = parse(device)?;
        self.edit(py, |observer| observer.profile.note(device, change))
    }

    /// Where no hook reports them: the allocator's own totals.
    fn sample(&self, py: Python<'_>, device: &str, active: u64, reserved: u64) -> PyResult<()> {
        let device = parse(device)?;
        self.edit(py, |observer| observer.profile.sample(device, active, reserved))
    }

    /// Where no hook calls the listener: `op` has run, or with none, a backward has.
    fn after(&self, py: Python<'_>, op: Option<&str>) -> PyResult<()> {
        let claim = |observer: &mut Observer| match op {
            Some(op) => {
                let op = observer.profile.labels.name(op);
                observer.claim(py, 0, true, op).map(drop)
            }
            None => observer.here(py).and_then(|site| observer.end_backward(py, site)),
        };
        self.with(py, claim).map(drop)
    }

    /// The history so far. `snapshot` is the CUDA allocator's own, pickled.
    fn recording(
        &self,
        py: Python<'_>,
        snapshot: Option<&[u8]>,
        notes: Vec<String>,
        has_raised: bool,
    ) -> PyResult<Recording> {
        let history = snapshot.and_then(|bytes| from_bytes(bytes).ok());
        let timeline = self.with(py, |observer| {
            observer.claim(py, 0, false, NameId::default())?;
            Ok(refine(&observer.profile, &history.unwrap_or_default(), has_raised))
        })?;
        let mut timeline = timeline.unwrap_or_default();
        timeline.notes.extend(notes);
        Ok(Recording::new(timeline, "profile"))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let leave = |open: &mut Observers| {
            open.retain(|(number, _)| *number != self.0);
            if open.is_empty() {
                journal::close();
            }
            Ok(())
        };
        journal::muted(|| with_open(py, leave)).unwrap_or(Ok(()))
    }
}
