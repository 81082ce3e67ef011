//! A budget's handle on the process's one pool.

use crate::gauge::GAUGES;

/// Keeps the pool caching from the first [`PoolHandle::open`] until it is dropped.
#[derive(Debug)]
pub struct PoolHandle(usize);

impl Default for PoolHandle {
    fn default() -> PoolHandle {
        PoolHandle(GAUGES.lock().pool.add_handle())
    }
}

impl PoolHandle {
    /// A block begins. `ceiling` is the most that may be in use and cached; without one, that is
    /// the peak of the bytes in use. With `simulate_oom`, an allocation beyond it fails.
    pub fn open(&self, ceiling: Option<u64>, simulate_oom: bool) {
        let mut gauges = GAUGES.lock();
        let in_use = gauges.host_in_use();
        gauges.pool.open(self.0, ceiling, simulate_oom, in_use);
        gauges.note_host_reserve();
    }

    /// The block ends.
    pub fn close(&self) {
        GAUGES.lock().pool.close(self.0);
    }
}

impl Drop for PoolHandle {
    fn drop(&mut self) {
        let mut gauges = GAUGES.lock();
        let in_use = gauges.host_in_use();
        gauges.pool.remove_handle(self.0, in_use);
        gauges.note_host_reserve();
    }
}

/// The bytes that the pool holds and no tensor uses.
pub fn cached_bytes() -> u64 {
    GAUGES.lock().pool.cached()
}
