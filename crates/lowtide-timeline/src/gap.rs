//! Why reserved memory exceeds active memory.
//!
//! The unit that can go back to the driver is a *page*: a whole segment, or one page of an
//! expandable one. A page is *pinned* while any block lies in it.

use rustc_hash::FxHashMap;

use crate::cuda::Settings;
use crate::ranges::Ranges;
use crate::trace::{Action, Block, Lane, Trace};

/// The causes at one moment. The first three add up to reserved less active.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gap {
    /// Wholly free pages, which go back to the driver when memory runs short.
    pub idle: u64,
    /// Free parts of pinned pages.
    pub split: u64,
    /// Free memory of all lanes but the busiest, and blocks that wait for another stream.
    pub other_streams: u64,
    /// What active blocks hold beyond their requests. It is a part of active memory.
    pub rounding: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Absent,
    Active,
    Deferred,
}

/// Counts the blocks in each page. The pages inside a block are its own and need no count.
#[derive(Default)]
struct Pins {
    counts: FxHashMap<u64, u32>,
    bytes: u64,
}

impl Pins {
    fn change(&mut self, block: &Block, ranges: &Ranges, settings: &Settings, added: bool) {
        let Some((address, home)) = block.address.and_then(|at| Some((at, ranges.containing(at)?)))
        else {
            return;
        };
        let page = if home.expandable { settings.page_size(home.small) } else { home.size };
        let page_of = |at: u64| at - (at - home.address) % page;
        let (first, last) = (page_of(address), page_of(address + block.size.max(1) - 1));
        let mut bytes = (last - first).saturating_sub(page);
        for end in std::iter::once(first).chain((last != first).then_some(last)) {
            let count = self.counts.entry(end).or_default();
            *count = if added { *count + 1 } else { count.saturating_sub(1) };
            if *count == u32::from(added) {
                bytes += page;
            }
        }
        self.bytes =
            if added { self.bytes.saturating_add(bytes) } else { self.bytes.saturating_sub(bytes) };
    }
}

/// The gap after each event. Without segments, all of it counts as idle.
pub fn gaps(trace: &Trace) -> impl Iterator<Item = Gap> {
    let settings = Settings::recorded(&trace.settings);
    let main = busiest_lane(trace);
    let mut states = vec![Presence::Absent; trace.blocks.len()];
    let (mut ranges, mut pins) = (Ranges::default(), Pins::default());
    // All but `rounding` count the main lane alone.
    let (mut reserved, mut active, mut deferred, mut rounding) = (0u64, 0, 0, 0);
    trace.events.iter().zip(trace.levels()).map(move |(event, level)| {
        let change = match event.action {
            Action::Alloc(id) => Some((id, Presence::Active)),
            Action::Defer(id) => Some((id, Presence::Deferred)),
            Action::Free(id) => Some((id, Presence::Absent)),
            Action::Reserve(id) if trace[id].lane == main => {
                ranges.insert(trace[id]);
                reserved += trace[id].size;
                None
            }
            Action::Release(id) => {
                reserved -= ranges.remove(&trace[id]);
                None
            }
            _ => None,
        };
        if let Some((id, now)) = change {
            let (block, was) = (&trace[id], std::mem::replace(&mut states[id.0 as usize], now));
            let shift = |total: &mut u64, state, bytes: u64| {
                *total += if now == state { bytes } else { 0 };
                *total -= if was == state { bytes } else { 0 };
            };
            shift(&mut rounding, Presence::Active, block.size.saturating_sub(block.requested));
            if block.lane == main {
                shift(&mut active, Presence::Active, block.size);
                shift(&mut deferred, Presence::Deferred, block.size);
                if (was == Presence::Absent) != (now == Presence::Absent) {
                    pins.change(block, &ranges, &settings, was == Presence::Absent);
                }
            }
        }
        let gap = level.reserved - level.active;
        if trace.segments.is_empty() {
            return Gap { idle: gap, rounding, ..Gap::default() };
        }
        let idle = reserved.saturating_sub(pins.bytes).min(gap);
        let split = pins.bytes.saturating_sub(active + deferred).min(gap - idle);
        Gap { idle, split, other_streams: gap - idle - split, rounding }
    })
}

fn busiest_lane(trace: &Trace) -> Lane {
    let mut totals = FxHashMap::<Lane, u64>::default();
    for block in &trace.blocks {
        let total = totals.entry(block.lane).or_default();
        *total = total.saturating_add(block.size);
    }
    let busiest = totals.into_iter().max_by_key(|&(lane, n)| (n, std::cmp::Reverse(lane)));
    busiest.map_or_else(Lane::default, |(lane, _)| lane)
}
