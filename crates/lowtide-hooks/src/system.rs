//! Questions about host memory that need no hook.

use lowtide_offload::HostMemory;
use lowtide_units::Bytes;
use sysinfo::System;

/// Launchers say in these how many processes they have started on this machine.
const RANK_COUNTS: [&str; 3] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"];

/// The machine's memory, within its container's limit if it has one.
pub fn host_memory() -> HostMemory {
    let mut system = System::new();
    system.refresh_memory();
    let container = system.cgroup_limits().map(|it| (it.total_memory, it.rss));
    let (most, taken) = container.unwrap_or((u64::MAX, 0));
    let count = |name: &&str| std::env::var(name).ok()?.parse().ok();
    HostMemory {
        total: Bytes(system.total_memory().min(most)),
        available: Bytes(system.available_memory().min(most.saturating_sub(taken))),
        ranks: RANK_COUNTS.iter().filter_map(count).max().unwrap_or(1),
    }
}

/// The bytes that this process could still take.
pub fn available_memory() -> u64 {
    host_memory().available.0
}
