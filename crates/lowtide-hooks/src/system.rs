//! Questions about host memory that need no hook.

use sysinfo::System;

/// The bytes that this process could still take, within its container's limit if it has one.
pub fn available_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let container = system.cgroup_limits().map(|it| it.total_memory.saturating_sub(it.rss));
    system.available_memory().min(container.unwrap_or(u64::MAX))
}
