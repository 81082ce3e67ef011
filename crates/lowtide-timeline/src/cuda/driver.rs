//! The memory that an allocator has from the driver, and what more it may take.

use super::{DRIVER_PAGE, Settings, UNLIMITED};
use crate::trace::Segment;

/// Above every address that a driver gives.
const FIRST_ADDRESS: u64 = 1 << 57;
/// More than any device has. It keeps the ranges of an unlimited allocator apart.
const LARGEST_DEVICE: u64 = 1 << 44;

/// What the driver was asked to do.
#[derive(Clone, Copy, Debug)]
pub(super) enum DriverCall {
    Reserve(Segment),
    Release(Segment),
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub reserved: u64,
    pub peak_reserved: u64,
    /// `reserved`, with each segment rounded up as the driver rounds it.
    pub charged: u64,
    pub most_charged: u64,
    /// The bytes of the last call that failed.
    pub last_wanted: u64,
    /// The least capacity at which some failed call would have succeeded.
    pub next_capacity: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Driver {
    settings: Settings,
    capacity: u64,
    totals: Totals,
    /// Where a recording put the next request. It settles a tie, or places a new segment.
    recorded_address: Option<u64>,
    cursor: u64,
    log: Option<Vec<DriverCall>>,
}

impl Driver {
    pub fn new(settings: Settings, capacity: u64) -> Driver {
        Driver {
            settings,
            capacity: capacity.min(UNLIMITED),
            totals: Totals { next_capacity: UNLIMITED, ..Totals::default() },
            recorded_address: None,
            cursor: FIRST_ADDRESS,
            log: None,
        }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn reset_peak(&mut self) {
        self.totals.peak_reserved = self.totals.reserved;
    }

    /// The calls since this was last asked. None is kept before the first time.
    pub fn take_log(&mut self) -> Vec<DriverCall> {
        self.log.replace(Vec::new()).unwrap_or_default()
    }

    pub fn follow(&mut self, recorded_address: Option<u64>) {
        self.recorded_address = recorded_address;
    }

    pub fn recorded_address(&self) -> Option<u64> {
        self.recorded_address
    }

    /// What the memory fraction leaves of the capacity.
    pub fn usable(&self) -> u64 {
        self.settings.usable(self.capacity)
    }

    pub fn page_size(&self, small: bool) -> u64 {
        self.settings.page_size(small)
    }

    /// The length of an expandable range that holds at least `size`: 9/8 of the device.
    pub fn range_length(&self, small: bool, size: u64) -> u64 {
        let device = self.capacity.min(LARGEST_DEVICE);
        (device + device / 8).max(size).next_multiple_of(self.page_size(small))
    }

    pub fn fraction_allows(&mut self, bytes: u64) -> bool {
        let total = self.totals.reserved + bytes;
        if let Some(fraction) = self.settings.fraction
            && total > self.usable()
        {
            self.fall_short(bytes, (total as f64 / fraction) as u64);
            return false;
        }
        true
    }

    pub fn has(&mut self, bytes: u64) -> bool {
        let total = self.totals.charged + bytes.next_multiple_of(DRIVER_PAGE);
        if total > self.capacity {
            self.fall_short(bytes, total);
        }
        total <= self.capacity
    }

    fn fall_short(&mut self, wanted: u64, capacity: u64) {
        self.totals.last_wanted = wanted;
        self.totals.next_capacity = self.totals.next_capacity.min(capacity);
    }

    pub fn new_address(&mut self, size: u64) -> u64 {
        self.recorded_address.take().unwrap_or_else(|| {
            // Addresses only break ties, so starting over does no harm.
            let address = if self.cursor > UNLIMITED { FIRST_ADDRESS } else { self.cursor };
            self.cursor = address + size;
            address
        })
    }

    pub fn reserve(&mut self, range: Segment) {
        let totals = &mut self.totals;
        totals.reserved += range.size;
        totals.charged += charge(&range);
        totals.most_charged = totals.most_charged.max(totals.charged);
        totals.peak_reserved = totals.peak_reserved.max(totals.reserved);
        self.log.iter_mut().for_each(|log| log.push(DriverCall::Reserve(range)));
    }

    pub fn release(&mut self, range: Segment) {
        self.totals.reserved -= range.size;
        self.totals.charged -= charge(&range);
        self.log.iter_mut().for_each(|log| log.push(DriverCall::Release(range)));
    }
}

fn charge(range: &Segment) -> u64 {
    if range.expandable { range.size } else { range.size.next_multiple_of(DRIVER_PAGE) }
}
