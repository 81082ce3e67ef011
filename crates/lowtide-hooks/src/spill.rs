//! Serves a request from a tier in place of the device. Nothing has to move for that, so it is safe
//! in the middle of any op.

use std::cell::{Cell, RefCell};

use lowtide_units::Bytes;

use crate::gauge::{Device, GAUGES};
use crate::pointers::DataPtr;
use crate::tiers::{Tier, allocate_in};

/// One thread's requests go to `tier` if they would take its device above `level`.
#[derive(Clone, Debug)]
pub struct Spill {
    /// Where they go.
    pub tier: Tier,
    /// The most bytes in use on the device.
    pub level: Bytes,
}

thread_local!(static SPILL: RefCell<Option<Spill>> = const { RefCell::new(None) });
thread_local!(static COUNT: Cell<u64> = const { Cell::new(0) });

/// How many of this thread's requests have gone to a tier by its rule.
pub(crate) fn count() -> u64 {
    COUNT.get()
}

/// Sets this thread's rule, and returns the one before. It takes the hook on the allocator.
pub fn set_spill(spill: Option<Spill>) -> Option<Spill> {
    SPILL.replace(spill)
}

/// `None` if the device is to serve the request, as when the tier is full.
pub(crate) fn by_level(is_cuda: bool, bytes: Bytes) -> Option<DataPtr> {
    let Spill { tier, level } = SPILL.try_with(|it| it.borrow().clone()).ok()??;
    let device = match (&tier, is_cuda) {
        (Tier::Disk(_), false) => Device::Cpu,
        (&Tier::Host(index, _), true) if crate::pinned::current_device() == Some(index) => {
            Device::Cuda(index)
        }
        _ => return None,
    };
    let is_above = Bytes(GAUGES.lock().in_use(device)).saturating_add(bytes) > level;
    let is_counted = bytes > Bytes::ZERO && !crate::switches::is_uncounted();
    let address = (is_above && is_counted).then(|| allocate_in(&tier, bytes, 0).ok())??;
    COUNT.set(COUNT.get() + 1);
    Some(DataPtr::in_tier(address, device))
}
