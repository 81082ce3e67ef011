//! Memory off the device that its kernels can still address: pinned host memory for CUDA, and
//! mapped files for the CPU. A storage whose pointer leads there is slow, and never wrong.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lowtide_offload::Gaps;
use lowtide_text::{Obstacle, Offloaded};
use lowtide_units::Bytes;
use spin::mutex::SpinMutex;

use crate::mapped::Mapping;
use crate::pinned::Pinned;

/// That of the CUDA allocator's blocks. Kernels are chosen by their operands' alignment.
const ALIGNMENT: u64 = 512;
const SMALLEST_CHUNK: u64 = 16 << 20;
const LARGEST_USUAL_CHUNK: u64 = 1 << 30;
/// A system may refuse one huge request and grant its parts. Each still holds any usual tensor.
const LARGEST_RESERVED_CHUNK: u64 = 8 << 30;

/// Where blocks come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tier {
    /// For the CUDA device with this index. Without a size, it is what the machine can spare.
    Host(u8, Option<Bytes>),
    /// Unnamed files in this folder, for the CPU.
    Disk(Arc<PathBuf>),
}

impl Tier {
    fn shares_with(&self, other: &Tier) -> bool {
        match (self, other) {
            (Tier::Host(ours, _), Tier::Host(theirs, _)) => ours == theirs,
            _ => self == other,
        }
    }
}

enum Memory {
    Pinned { _owner: Pinned },
    Mapped(Arc<Mapping>),
}

struct Chunk {
    tier: Tier,
    memory: Memory,
    len: u64,
    gaps: Gaps,
    /// Freed, but kernels that use them may still be queued.
    retired: Vec<Range<u64>>,
    blocks: usize,
}

/// One storage's bytes in a tier.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// No other block ever has it.
    pub serial: u64,
    /// Its size.
    pub bytes: Bytes,
}

pub(crate) struct Tiers {
    /// By address, as the blocks are.
    chunks: BTreeMap<u64, Chunk>,
    blocks: BTreeMap<u64, Block>,
    serial: u64,
    /// While there are any, empty chunks are kept for the next step.
    leases: usize,
    /// A forked process shares the files, and has no CUDA.
    is_in_child: bool,
}

pub(crate) static TIERS: SpinMutex<Tiers, spin::Yield> = SpinMutex::new(Tiers {
    chunks: BTreeMap::new(),
    blocks: BTreeMap::new(),
    serial: 0,
    leases: 0,
    is_in_child: false,
});
/// The bytes in blocks, of the host and of the disk.
static IN_USE: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

fn in_use(tier: &Tier) -> &'static AtomicU64 {
    &IN_USE[usize::from(matches!(tier, Tier::Disk(_)))]
}

impl Tiers {
    fn chunks_of(&mut self, tier: &Tier) -> impl Iterator<Item = &mut Chunk> {
        self.chunks.values_mut().filter(move |chunk| chunk.tier.shares_with(tier))
    }

    fn take(&mut self, tier: &Tier, bytes: Bytes, skew: u64) -> Option<usize> {
        let address = self.chunks_of(tier).find_map(|chunk| {
            let address = chunk.gaps.take((skew + bytes.0).next_multiple_of(ALIGNMENT))?;
            chunk.blocks += 1;
            Some(address + skew)
        })?;
        self.serial += 1;
        self.blocks.insert(address, Block { serial: self.serial, bytes });
        in_use(tier).fetch_add(bytes.0, Relaxed);
        Some(address as usize)
    }

    /// They are to be dropped outside the lock, since that waits for the device.
    fn take_empty(&mut self) -> Vec<Chunk> {
        let is_empty = |(&start, chunk): (&u64, &Chunk)| (chunk.blocks == 0).then_some(start);
        let empty = Vec::from_iter(self.chunks.iter().filter_map(is_empty));
        let empty = empty.iter().filter(|_| !self.is_in_child);
        empty.filter_map(|start| self.chunks.remove(start)).collect()
    }

    pub fn mappings(&self) -> Vec<Arc<Mapping>> {
        let mapping = |chunk: &Chunk| match &chunk.memory {
            Memory::Mapped(mapping) => Some(mapping.clone()),
            Memory::Pinned { .. } => None,
        };
        self.chunks.values().filter_map(mapping).collect()
    }

    /// It allocates nothing, since a signal handler asks.
    pub fn is_mapped(&self, address: u64) -> bool {
        self.chunks
            .values()
            .any(|it| matches!(&it.memory, Memory::Mapped(it) if it.contains(address)))
    }

    pub fn start_child(&mut self) {
        self.is_in_child = true;
        self.mappings().iter().for_each(|it| it.close_to_child());
    }
}

/// What this process has in each tier.
pub fn in_tiers() -> Offloaded {
    let [host, disk] = [0, 1].map(|index| Bytes(IN_USE[index].load(Relaxed)));
    Offloaded { host, disk }
}

/// The block that starts at `address`, if one does.
pub fn block_at(address: usize) -> Option<Block> {
    let has_blocks = in_tiers().total() > Bytes::ZERO;
    has_blocks.then(|| TIERS.lock().blocks.get(&(address as u64)).copied())?
}

/// The address of a new block, which is the caller's to give to a storage. It is `skew` bytes past an
/// aligned one, since the CPU's kernels may round differently at another alignment.
pub fn allocate_in(tier: &Tier, bytes: Bytes, skew: u8) -> Result<usize, Obstacle> {
    if TIERS.lock().is_in_child {
        return Err(Obstacle::Forked);
    }
    let take = || TIERS.lock().take(tier, bytes, skew.into());
    let mut found = take().or_else(|| recycle(tier, bytes).then(take)?);
    while found.is_none() {
        match grow(tier, (u64::from(skew) + bytes.0).next_multiple_of(ALIGNMENT)) {
            Ok(()) => found = take(),
            Err(obstacle) => return recycle(tier, Bytes(1)).then(take).flatten().ok_or(obstacle),
        }
    }
    Ok(found.unwrap_or_default())
}

/// Sees to it that `tier` has about so many bytes free, for work that must not fail halfway.
pub fn reserve_in(tier: &Tier, bytes: Bytes) -> Result<(), Obstacle> {
    recycle(tier, Bytes(1));
    let free: u64 = TIERS.lock().chunks_of(tier).map(|chunk| chunk.gaps.total()).sum();
    let missing = bytes.0.saturating_sub(free);
    if let (Tier::Host(_, size), 1..) = (tier, missing) {
        crate::pinned::allowed(*size, Bytes(held_in(tier)), Bytes(missing))?;
    }
    let count = missing.div_ceil(LARGEST_RESERVED_CHUNK);
    let len = missing.div_ceil(count.max(1)).next_multiple_of(ALIGNMENT);
    (0..count).try_for_each(|_| add_chunk(tier, len, len)).inspect_err(|_| drop_empty())
}

fn held_in(tier: &Tier) -> u64 {
    TIERS.lock().chunks_of(tier).map(|chunk| chunk.len).sum()
}

fn drop_empty() {
    let empty = TIERS.lock().take_empty();
    drop(empty);
}

/// Waits for the device so as to use retired blocks again, if they come to `bytes`.
fn recycle(tier: &Tier, bytes: Bytes) -> bool {
    let mut tiers = TIERS.lock();
    let retired = tiers.chunks_of(tier).flat_map(|chunk| &chunk.retired);
    let is_worthwhile = retired.map(|it| it.end - it.start).sum::<u64>() >= bytes.0;
    let (&Tier::Host(index, _), true) = (tier, is_worthwhile) else { return false };
    let mut retired = Vec::new();
    for chunk in tiers.chunks_of(tier) {
        // It has to outlast the wait.
        chunk.blocks += chunk.retired.len();
        retired.append(&mut chunk.retired);
    }
    drop(tiers);
    crate::pinned::synchronize(index);
    let mut tiers = TIERS.lock();
    for range in retired {
        if let Some((_, chunk)) = tiers.chunks.range_mut(..=range.start).next_back() {
            chunk.blocks -= 1;
            chunk.gaps.give(range);
        }
    }
    true
}

/// Adds a chunk of at least `least` bytes. Each is a little larger than the last, so they are few.
fn grow(tier: &Tier, least: u64) -> Result<(), Obstacle> {
    let usual = (held_in(tier) / 4).clamp(SMALLEST_CHUNK, LARGEST_USUAL_CHUNK);
    add_chunk(tier, least, (usual / least).max(1) * least).or_else(|_| {
        drop_empty();
        add_chunk(tier, least, least)
    })
}

fn add_chunk(tier: &Tier, least: u64, wanted: u64) -> Result<(), Obstacle> {
    let (start, len, memory) = match tier {
        Tier::Host(_, size) => {
            let len =
                crate::pinned::allowed(*size, Bytes(held_in(tier)), Bytes(least))?.0.min(wanted);
            let pinned = Pinned::new(len)?;
            (pinned.address(), len, Memory::Pinned { _owner: pinned })
        }
        Tier::Disk(folder) => {
            let mapping = Mapping::new(folder, wanted)?;
            (mapping.address(), wanted, Memory::Mapped(Arc::new(mapping)))
        }
    };
    let mut gaps = Gaps::default();
    gaps.give(start..start + len);
    let chunk = Chunk { tier: tier.clone(), memory, len, gaps, retired: Vec::new(), blocks: 0 };
    TIERS.lock().chunks.insert(start, chunk);
    if let Tier::Disk(_) = tier {
        crate::mapped::start_trimming();
    }
    Ok(())
}

/// Frees the block at `address`. Returns whether there was one.
pub(crate) fn free(address: usize) -> bool {
    if block_at(address).is_none() {
        return false;
    }
    let (start, mut tiers) = (address as u64, TIERS.lock());
    let Some(Block { bytes, .. }) = tiers.blocks.remove(&start) else { return false };
    if let Some((_, chunk)) = tiers.chunks.range_mut(..=start).next_back() {
        let range = start / ALIGNMENT * ALIGNMENT..(start + bytes.0).next_multiple_of(ALIGNMENT);
        in_use(&chunk.tier).fetch_sub(bytes.0, Relaxed);
        chunk.blocks -= 1;
        match chunk.memory {
            Memory::Pinned { .. } => chunk.retired.push(range),
            Memory::Mapped(_) => chunk.gaps.give(range),
        }
    }
    let empty = if tiers.leases == 0 { tiers.take_empty() } else { Vec::new() };
    drop(tiers);
    drop(empty);
    true
}

/// What a `c10::DataPtr` calls to free a block.
pub(crate) extern "C" fn delete(context: *mut c_void) {
    free(context as usize);
}

/// Keeps the tiers' empty chunks until it is dropped.
#[derive(Debug)]
pub struct Lease(());

impl Default for Lease {
    fn default() -> Lease {
        TIERS.lock().leases += 1;
        Lease(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut tiers = TIERS.lock();
        tiers.leases -= 1;
        let empty = tiers.take_empty();
        drop(tiers);
        drop(empty);
    }
}
