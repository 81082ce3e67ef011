//! The tiers that a budget may use, and who is served from them when the device refuses.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Instant;

use lowtide_hooks::{Lease, Tier};
use lowtide_offload::Link;
use lowtide_text::{Obstacle, Offloaded};
use lowtide_units::Bytes;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The first transfer of at least this size is timed.
const SMALLEST_TIMED: Bytes = Bytes(16 << 20);
/// In bytes a nanosecond. Above it, the timer has measured little but the call.
const FASTEST_LINK: f64 = 70.0;

/// One budget's `host=` and `disk=`.
pub struct Outlet {
    /// `None` is what the machine can spare.
    pub host: Option<Bytes>,
    pub disk: Option<Arc<PathBuf>>,
    /// The way to the host and to the disk, once they have been measured.
    pub links: [OnceLock<Link>; 2],
    /// FSDP manages the weights, their gradients and their state.
    pub is_sharded: AtomicBool,
    has_told: AtomicBool,
    _lease: Lease,
}

/// Those that serve what is refused between steps, as when a model is loaded.
static STANDING_BY: Mutex<Vec<Weak<Outlet>>> = Mutex::new(Vec::new());

thread_local!(static OWN: RefCell<Option<Arc<Outlet>>> = const { RefCell::new(None) });

impl Outlet {
    pub fn new(host: Option<&str>, disk: Option<PathBuf>) -> PyResult<Outlet> {
        let host = host.map(lowtide_text::parse_host).transpose();
        let host = host.map_err(|it| PyValueError::new_err(format!("host: {it}")))?;
        let disk = disk.map(std::path::absolute).transpose()?;
        if let Some(Err(obstacle)) = disk.as_deref().map(lowtide_hooks::check_folder) {
            return Err(PyValueError::new_err(format!("disk: {obstacle}")));
        }
        let (links, is_sharded, has_told, _lease) = Default::default();
        Ok(Outlet { host, disk: disk.map(Arc::new), links, is_sharded, has_told, _lease })
    }

    /// The tier that the CUDA device with this index can address, or else the CPU.
    pub fn tier(&self, cuda_index: Option<u8>) -> Option<Tier> {
        match cuda_index {
            Some(index) => (self.host != Some(Bytes::ZERO)).then_some(Tier::Host(index, self.host)),
            None => self.disk.clone().map(Tier::Disk),
        }
    }

    /// The way to the host, or else to the disk.
    pub(super) fn link(&self, is_host: bool) -> Link {
        let usual = if is_host { Link::BUS } else { Link::DISK };
        self.links[usize::from(!is_host)].get().copied().unwrap_or(usual)
    }

    /// Does `work`, a whole transfer of so many `bytes`, and learns the link's speed from the first.
    pub(super) fn timed<T>(
        &self,
        synchronize: impl Fn() -> PyResult<()>,
        (bytes, is_host): (Bytes, bool),
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let link = &self.links[usize::from(!is_host)];
        if bytes < SMALLEST_TIMED || link.get().is_some() {
            return work();
        }
        synchronize()?;
        let started = Instant::now();
        let result = work()?;
        synchronize()?;
        let bytes_per_nano = bytes.0 as f64 / started.elapsed().as_nanos().max(1) as f64;
        let usual = self.link(is_host);
        let measured =
            Some(Link { bytes_per_nano, ..usual }).filter(|_| bytes_per_nano < FASTEST_LINK);
        link.get_or_init(|| measured.unwrap_or(usual));
        Ok(result)
    }

    /// Whether the user has named a tier for a device of this kind.
    pub fn is_elective(&self, is_cuda: bool) -> bool {
        self.disk.is_some() || (is_cuda && self.host > Some(Bytes::ZERO))
    }

    /// The option that would let a device of this kind offload its weights, unless it is set.
    pub fn unused_tier(&self, device: &str) -> Option<&'static str> {
        let is_free = cfg!(target_os = "linux") && !self.is_sharded.load(Relaxed);
        match device.split(':').next().filter(|_| is_free)? {
            "cpu" if self.disk.is_none() => Some("disk=FOLDER"),
            "cuda" if self.host == Some(Bytes::ZERO) => Some("a size for host="),
            _ => None,
        }
    }

    /// What to tell the user, the first time that host memory is used unasked.
    pub fn take_notice(&self) -> Option<&'static str> {
        let is_due = self.host.is_none() && lowtide_hooks::in_tiers().host > Bytes::ZERO;
        (is_due && !self.has_told.swap(true, Relaxed)).then(Offloaded::notice)
    }

    /// From now on, for as long as it lives.
    pub fn stand_by(self: &Arc<Self>) {
        let mut all = STANDING_BY.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(self));
        all.push(Arc::downgrade(self));
    }

    /// Serves the requests of `work` that the device refuses.
    pub(super) fn serving<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        let before = Outlet::set_own(Some(self.clone()));
        let result = work();
        Outlet::set_own(before);
        result
    }

    /// Has it serve this thread's refused requests, or with `None` ends that. Returns the one before.
    pub(super) fn set_own(outlet: Option<Arc<Outlet>>) -> Option<Arc<Outlet>> {
        OWN.replace(outlet)
    }
}

/// The tier for a refused request of an optimizer's step, or of a transfer.
pub fn spill_on_this_thread(device: u8) -> Option<Tier> {
    OWN.try_with(|own| own.borrow().as_ref()?.tier(Some(device))).ok()?
}

/// The tier for a request that is refused while no step is open.
pub fn spill_outside_steps(device: u8) -> Option<Tier> {
    let all = STANDING_BY.lock().unwrap_or_else(PoisonError::into_inner);
    let mut outlets = all.iter().rev().filter_map(Weak::upgrade);
    outlets.find(|it| !it.is_sharded.load(Relaxed))?.tier(Some(device))
}

impl super::Bindings {
    /// A graph would go on using a block after it has been freed.
    pub fn may_spill(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(!self.is_capturing.call0(py)?.is_truthy(py)?)
    }
}

/// Replaces the reason why no tier has served the latest refused request, and returns the one before.
pub fn set_last_obstacle(obstacle: Option<Obstacle>) -> Option<Obstacle> {
    static LAST: Mutex<Option<Obstacle>> = Mutex::new(None);
    std::mem::replace(&mut LAST.lock().unwrap_or_else(PoisonError::into_inner), obstacle)
}

/// PyTorch's own error follows, and knows nothing of the tier.
pub fn tell_of_obstacle(obstacle: Obstacle) {
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    set_last_obstacle(Some(obstacle.clone()));
    if !HAS_TOLD.swap(true, Relaxed) {
        let line = format!("lowtide: the device is out of memory, and {obstacle}\n");
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }
}

/// Hooks the allocator of CUDA, which must have started, or of the CPU. Returns whether it could.
#[pyfunction]
pub fn hook_spilling(is_cuda: bool) -> bool {
    let hook = || {
        if is_cuda { crate::refusals::hook() } else { lowtide_hooks::hook_cpu_requests().is_ok() }
    };
    super::storages::are_recognised() && hook()
}

/// Whether the storage at this address is in a tier.
#[pyfunction]
pub fn is_offloaded(address: usize) -> bool {
    lowtide_hooks::block_at(address).is_some()
}

/// Whether any storage is.
#[pyfunction]
pub fn is_in_use() -> bool {
    lowtide_hooks::in_tiers().total() > Bytes::ZERO
}
