//! A model of when a device's kernels and transfers run. It predicts how long kernels wait.

use lowtide_units::{Bytes, Nanos};

/// What the shortest transfer takes.
const LATENCY: Nanos = Nanos(10_000);

/// The way between a device and a tier.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// In each direction. It is also the gigabytes in a second.
    pub bytes_per_nano: f64,
    /// Whether kernels run on while bytes go out.
    pub overlaps: bool,
}

impl Link {
    /// PCIe 4 to pinned memory, until it has been measured.
    pub const BUS: Link = Link { bytes_per_nano: 25.0, overlaps: true };
    /// An ordinary SSD, likewise.
    pub const DISK: Link = Link { bytes_per_nano: 1.0, overlaps: false };

    /// What it carries in so much time.
    pub fn bytes_in(self, nanos: Nanos) -> Bytes {
        Bytes((nanos.0 as f64 * self.bytes_per_nano) as u64)
    }

    /// What one transfer takes.
    pub fn nanos(self, bytes: Bytes) -> Nanos {
        LATENCY + Nanos((bytes.0 as f64 / self.bytes_per_nano) as u64)
    }
}

/// A direction. Each has its own queue.
#[derive(Clone, Copy, Debug)]
pub enum Lane {
    /// To the device.
    In,
    /// From it.
    Out,
}

/// See the module's description.
#[derive(Clone, Copy, Debug)]
pub struct Timeline {
    /// What transfers take from here on.
    pub link: Link,
    work: Nanos,
    waits: Nanos,
    /// When each lane falls idle.
    idle: [Nanos; 2],
}

impl Default for Timeline {
    fn default() -> Timeline {
        Timeline { link: Link::BUS, work: Nanos::ZERO, waits: Nanos::ZERO, idle: [Nanos::ZERO; 2] }
    }
}

impl Timeline {
    /// The time that kernels have run.
    pub fn work(&self) -> Nanos {
        self.work
    }

    /// The time that they have waited.
    pub fn waits(&self) -> Nanos {
        self.waits
    }

    /// Kernels run for so long.
    pub fn run(&mut self, nanos: Nanos) {
        self.work += nanos;
    }

    /// Queues a transfer behind the kernels so far, and returns when it ends.
    pub fn transfer(&mut self, lane: Lane, bytes: Bytes) -> Nanos {
        let idle = &mut self.idle[lane as usize];
        *idle = (self.work + self.waits).max(*idle) + self.link.nanos(bytes);
        *idle
    }

    /// The next kernel starts no sooner.
    pub fn wait_until(&mut self, time: Nanos) {
        self.waits += time.above(self.work + self.waits);
    }

    /// A transfer that no kernel runs beside.
    pub fn block(&mut self, bytes: Bytes) {
        if bytes > Bytes::ZERO {
            self.waits += self.link.nanos(bytes);
        }
    }
}
