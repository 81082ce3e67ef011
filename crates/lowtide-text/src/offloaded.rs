//! What is off the device, and why no more could go.

use std::fmt;

use crate::size::{Bytes, Limit, LimitError};

const SECONDS_IN_A_DAY: f64 = 86_400.0;

/// The bytes in each tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloaded {
    /// In pinned host memory.
    pub host: Bytes,
    /// In files.
    pub disk: Bytes,
}

impl Offloaded {
    /// Both together.
    pub fn total(self) -> Bytes {
        self.host + self.disk
    }

    /// Raises each to that of `other`, if that is more.
    pub fn raise_to(&mut self, other: Offloaded) {
        self.host.raise_to(other.host);
        self.disk.raise_to(other.disk);
    }

    /// What a budget says when it first uses host memory that nobody has asked it to.
    pub fn notice() -> &'static str {
        "lowtide: this does not fit the device, so some tensors now live in host memory, which is \
         slower; results are unchanged. Set host=0, or --host 0, to get an error instead."
    }
}

impl fmt::Display for Offloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.host, self.disk) {
            (host, Bytes::ZERO) => write!(f, "{host} in host memory"),
            (Bytes::ZERO, disk) => write!(f, "{disk} on disk"),
            (host, disk) => write!(f, "{host} in host memory and {disk} on disk"),
        }
    }
}

/// What a step had off the device, and what that cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Offloading {
    /// The most at once.
    pub held: Offloaded,
    /// How long kernels are predicted to have waited for transfers.
    pub wait_seconds: f64,
    /// What it wrote to disk.
    pub written: Bytes,
    /// How long it took.
    pub seconds: f64,
}

impl Offloading {
    /// What such steps write to disk in a day.
    pub fn written_in_a_day(&self) -> Bytes {
        Bytes((self.written.0 as f64 * SECONDS_IN_A_DAY / self.seconds.max(1e-6)) as u64)
    }

    /// The rows of a report.
    pub(crate) fn rows(&self) -> Vec<(&'static str, String)> {
        let Offloading { held, wait_seconds, written, .. } = *self;
        let moved = format!("{held}; about {wait_seconds:.2} s of waiting for transfers");
        let writes = format!("up to {written} a step, or {} a day", self.written_in_a_day());
        let rows = [("offloaded", moved, held.total()), ("disk writes", writes, held.disk)];
        rows.into_iter().filter(|row| row.2 > Bytes::ZERO).map(|row| (row.0, row.1)).collect()
    }
}

/// Why tensors could not be moved.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    /// The user's size has been reached.
    #[error("no more could be moved within host={0}; raise that if the machine has the memory")]
    HostSize(Bytes),
    /// The machine has no more to spare.
    #[error(
        "host memory is too short for {wanted} more, after the {held} that has been taken: lowtide \
         leaves {reserve} of it free{}; free some, or give host= a size, which is taken on trust",
        if *ranks > 1 { format!(", and shares the rest among {ranks} ranks") } else { String::new() }
    )]
    HostShort {
        /// What was asked for.
        wanted: Bytes,
        /// What has been pinned.
        held: Bytes,
        /// What is left to others.
        reserve: Bytes,
        /// The processes on this machine.
        ranks: u64,
    },
    /// The driver would not pin so many bytes.
    #[error(
        "CUDA refused to pin {0} more of host memory; free some, or raise the system's cap on \
         pinned memory, which is low under WSL"
    )]
    PinRefused(Bytes),
    /// The disk has too little space.
    #[error(
        "the disk of {folder} is too full for {wanted} more: it has {free} free, of which lowtide \
         leaves {reserve}; free some, or name another folder"
    )]
    DiskFull {
        /// The user's folder.
        folder: String,
        /// What was asked for.
        wanted: Bytes,
        /// What the disk has.
        free: Bytes,
        /// What is left to others.
        reserve: Bytes,
    },
    /// A folder, and the system's error.
    #[error(
        "cannot keep tensors in {0}: {1}; name a folder that you can write to, on a disk with room"
    )]
    Disk(String, String),
    /// The folder is on a tmpfs.
    #[error("{0} is itself in memory (tmpfs), so it would save none; name a folder on a disk")]
    DiskInMemory(String),
    /// A graph has the addresses of the weights.
    #[error("weights stay on the device while a CUDA graph exists, since it holds their addresses")]
    CudaGraph,
    /// The process is a forked one.
    #[error("a forked process cannot move tensors; start it with the \"spawn\" method")]
    Forked,
}

/// Reads the size of `host=`, which may be 0.
pub fn parse_host(text: &str) -> Result<Bytes, String> {
    match Limit::parse(text.strip_suffix(" B").unwrap_or(text)) {
        Ok(Limit::Bytes(bytes)) => Ok(Bytes(bytes)),
        Err(LimitError::OutOfRange(_)) if !text.contains(|it| matches!(it, '1'..='9')) => {
            Ok(Bytes::ZERO)
        }
        Ok(_) | Err(LimitError::Unreadable(_)) => Err(format!(
            "{text:?} is not a size\nhelp: write it like \"32GiB\"; 0 forbids host memory, and by \
             default it is used only when needed"
        )),
        Err(error) => Err(error.to_string()),
    }
}

/// The error for a transfer whose two ends have different checksums.
pub fn transfer_differs() -> &'static str {
    "a tensor that lowtide moved off the device, or fetched back, arrived with other bytes\nit was \
     written during the step behind PyTorch's back (through a raw pointer, a hook, another stream \
     or another thread), or the transfer is faulty\nhelp: make such writes between steps; if there \
     are none, run `lowtide check`, and set host=0 meanwhile\nnote: weights and optimizer state are \
     untouched, but gradients may be wrong: zero the gradients (optimizer.zero_grad()) before the \
     next step"
}
