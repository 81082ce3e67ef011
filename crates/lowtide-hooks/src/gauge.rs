//! The bytes in use on each device, and their peak as each watcher has seen it.

use rustc_hash::{FxBuildHasher, FxHashMap};
use spin::mutex::SpinMutex;

use crate::journal::{self, Change, Entry, new_serial};
use crate::outsize::Outsize;
use crate::pool::Pool;
use crate::switches::is_uncounted;
use crate::{System, vacancy};

/// A device whose bytes are counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// Host memory, counted block by block.
    Cpu,
    /// A CUDA device, whose allocator reports its own total.
    Cuda(u8),
}

/// What a [`Watch`] saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// Bytes in use now.
    pub now: u64,
    /// The most in use since the last reading.
    pub peak: u64,
}

/// What the CUDA allocator says of itself.
pub(crate) struct Totals {
    pub allocated: u64,
    pub reserved: u64,
}

#[derive(Clone, Copy)]
struct Block {
    bytes: u64,
    adopted: bool,
}

pub(crate) struct Gauges {
    blocks: FxHashMap<usize, Block>,
    /// The host first, then CUDA devices by index.
    in_use: [u64; 257],
    peaks: Vec<Option<(Device, u64)>>,
    /// The devices and sizes of blocks that were allocated uncounted.
    hidden: FxHashMap<usize, (Device, u64)>,
    hidden_bytes: [u64; 257],
    pub pool: Pool<System>,
    pub journal: Vec<Entry>,
    pub outsize: Vec<Option<Outsize>>,
}

/// A spin lock, because it can be unlocked after a fork and is seldom held for long.
pub(crate) static GAUGES: SpinMutex<Gauges, spin::Yield> = SpinMutex::new(Gauges {
    blocks: FxHashMap::with_hasher(FxBuildHasher),
    in_use: [0; 257],
    peaks: Vec::new(),
    hidden: FxHashMap::with_hasher(FxBuildHasher),
    hidden_bytes: [0; 257],
    pool: Pool::new(),
    journal: Vec::new(),
    outsize: Vec::new(),
});

impl Device {
    fn slot(self) -> usize {
        match self {
            Device::Cpu => 0,
            Device::Cuda(index) => usize::from(index) + 1,
        }
    }
}

impl Gauges {
    fn set(&mut self, device: Device, bytes: u64) {
        self.in_use[device.slot()] = bytes;
        for (_, peak) in self.peaks.iter_mut().flatten().filter(|peak| peak.0 == device) {
            *peak = bytes.max(*peak);
        }
    }

    pub(crate) fn in_use(&self, device: Device) -> u64 {
        self.in_use[device.slot()]
    }

    pub(crate) fn host_in_use(&self) -> u64 {
        self.in_use[0]
    }

    pub(crate) fn host_blocks(&self) -> Vec<(u64, u64)> {
        self.blocks.iter().map(|(&address, block)| (address as u64, block.bytes)).collect()
    }

    /// A CUDA block has come or gone, which leaves these totals by PyTorch's count.
    pub(crate) fn reported(&mut self, index: u8, address: usize, change: i64, totals: Totals) {
        let device = Device::Cuda(index);
        self.note(device, || Change::Reserved(totals.reserved));
        self.outsize.iter_mut().flatten().for_each(|it| it.note(index, address, change));
        if change <= 0 {
            self.unhide(address);
            self.note(device, || Change::Free { address: address as u64 });
        } else if is_uncounted() {
            self.hide(device, address, change as u64);
        } else {
            self.note_alloc(device, address, change as u64);
        }
        self.set_total(device, totals.allocated);
    }

    pub(crate) fn note(&mut self, device: Device, change: impl FnOnce() -> Change) {
        journal::note(&mut self.journal, device, change);
    }

    pub(crate) fn note_refusal(&mut self, device: Device, bytes: u64) {
        self.note(device, || Change::Refuse { bytes, serial: new_serial() });
    }

    pub(crate) fn note_host_reserve(&mut self) {
        let held = if self.pool.is_active() { self.in_use[0] + self.pool.cached() } else { 0 };
        self.note(Device::Cpu, || Change::Reserved(held));
    }

    fn note_alloc(&mut self, device: Device, address: usize, bytes: u64) {
        self.note(device, || Change::Alloc {
            address: address as u64,
            bytes,
            serial: new_serial(),
        });
    }

    fn set_total(&mut self, device: Device, allocated: u64) {
        self.set(device, allocated.saturating_sub(self.hidden_bytes[device.slot()]));
    }

    fn hide(&mut self, device: Device, address: usize, bytes: u64) {
        self.unhide(address);
        self.hidden.insert(address, (device, bytes));
        self.hidden_bytes[device.slot()] += bytes;
    }

    fn unhide(&mut self, address: usize) {
        if let Some((device, bytes)) = self.hidden.remove(&address) {
            self.hidden_bytes[device.slot()] -= bytes;
        }
    }

    pub(crate) fn allocated(&mut self, address: usize, bytes: u64, adopted: bool) {
        if !adopted && is_uncounted() {
            return self.hide(Device::Cpu, address, bytes);
        }
        let replaced = self.blocks.insert(address, Block { bytes, adopted });
        let in_use = self.in_use[0] + bytes - replaced.map_or(0, |block| block.bytes);
        self.set(Device::Cpu, in_use);
        self.note_alloc(Device::Cpu, address, bytes);
        self.note_host_reserve();
    }

    /// Blocks from before the hook are unknown, and pass through.
    pub(crate) fn freed(&mut self, address: usize) {
        self.unhide(address);
        if let Some(block) = self.blocks.remove(&address) {
            self.in_use[0] -= block.bytes;
            self.note(Device::Cpu, || Change::Free { address: address as u64 });
        }
    }
}

/// Counts a host block that the hook did not see. Returns false if it was counted already.
pub fn adopt(address: usize, bytes: u64) -> bool {
    let is_on_disk = crate::tiers::block_at(address).is_some();
    let mut gauges = GAUGES.lock();
    let is_known = gauges.blocks.contains_key(&address) || gauges.hidden.contains_key(&address);
    let is_new = bytes > 0 && !is_known && !is_on_disk && !is_uncounted();
    if is_new {
        gauges.allocated(address, bytes, true);
    }
    is_new
}

/// Stops counting an adopted block. If the hook has seen it go, its address may be another's now.
pub fn disown(address: usize) {
    let mut gauges = GAUGES.lock();
    if gauges.blocks.get(&address).is_some_and(|block| block.adopted) {
        gauges.freed(address);
    }
}

/// Sets the total of a CUDA device.
pub fn set_in_use(index: u8, bytes: u64) {
    GAUGES.lock().set_total(Device::Cuda(index), bytes);
}

/// Follows one device's peak without disturbing other watchers or PyTorch's own statistics.
#[derive(Debug)]
pub struct Watch {
    device: Device,
    index: usize,
}

impl Watch {
    /// Starts watching.
    pub fn new(device: Device) -> Watch {
        let mut gauges = GAUGES.lock();
        let index = vacancy(&mut gauges.peaks);
        gauges.peaks[index] = Some((device, gauges.in_use[device.slot()]));
        Watch { device, index }
    }

    /// The device watched.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Reads the gauge, and starts the next peak from here.
    pub fn read(&mut self) -> Reading {
        let mut gauges = GAUGES.lock();
        let now = gauges.in_use[self.device.slot()];
        let peak = gauges.peaks[self.index].replace((self.device, now));
        Reading { now, peak: peak.map_or(now, |(_, peak)| peak) }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        GAUGES.lock().peaks[self.index] = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_watcher_has_its_own_peak() {
        let (mut first, mut second) = (Watch::new(Device::Cuda(7)), Watch::new(Device::Cuda(7)));
        set_in_use(7, 900);
        set_in_use(7, 100);
        assert_eq!(first.read(), Reading { now: 100, peak: 900 });
        set_in_use(7, 300);
        assert_eq!(first.read(), Reading { now: 300, peak: 300 });
        assert_eq!(second.read(), Reading { now: 300, peak: 900 });
    }

    #[test]
    fn a_late_disown_leaves_the_next_block_at_that_address_alone() {
        let mut watch = Watch::new(Device::Cpu);
        assert!(adopt(0x40, 100));
        assert!(!adopt(0x40, 100));
        GAUGES.lock().freed(0x40);
        GAUGES.lock().allocated(0x40, 30, false);
        disown(0x40);
        GAUGES.lock().freed(0x80);
        assert_eq!(watch.read(), Reading { now: 30, peak: 100 });
    }
}
