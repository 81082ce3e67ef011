//! A budget's claim on the process's one pool.

use crate::gauge::GAUGES;
use crate::pool::Terms;

/// Keeps the pool caching from the first [`Lease::open`] until it is dropped.
#[derive(Debug)]
pub struct Lease(usize);

impl Default for Lease {
    fn default() -> Lease {
        Lease(GAUGES.lock().pool.admit())
    }
}

impl Lease {
    /// A block begins.
    pub fn open(&self, terms: Terms) {
        let mut gauges = GAUGES.lock();
        let in_use = gauges.host_in_use();
        gauges.pool.open(self.0, terms, in_use);
        gauges.note_host_reserve();
    }

    /// The block ends. Returns the size of the last allocation that it refused.
    pub fn close(&self) -> Option<u64> {
        GAUGES.lock().pool.close(self.0)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut gauges = GAUGES.lock();
        let in_use = gauges.host_in_use();
        gauges.pool.dismiss(self.0, in_use);
        gauges.note_host_reserve();
    }
}

/// The bytes that the pool holds and no tensor uses.
pub fn cached_bytes() -> u64 {
    GAUGES.lock().pool.cached()
}
