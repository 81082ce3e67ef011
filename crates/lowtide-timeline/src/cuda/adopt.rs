//! Starting from the layout that a recording found.

use std::collections::BTreeMap;

use super::Settings;
use super::driver::Driver;
use crate::chunks::{ChunkId, Chunks, State};
use crate::ranges::Ranges;
use crate::trace::{Action, BlockId, Segment, Trace};

/// What a trace's opening holds.
pub(super) struct Layout {
    /// The segments of each pool in order, and the address at which an expandable range begins.
    pools: Vec<(u64, Vec<Segment>)>,
    blocks: Vec<BlockId>,
}

impl Layout {
    /// None if the opening has no segments.
    pub fn of(trace: &Trace, settings: &Settings) -> Option<Layout> {
        let (mut ranges, mut blocks) = (Ranges::default(), Vec::new());
        for event in &trace.events[..trace.opening] {
            match event.action {
                Action::Reserve(id) => ranges.insert(trace[id]),
                Action::Release(id) => _ = ranges.remove(&trace[id]),
                Action::Alloc(id) => blocks.push(id),
                _ => {}
            }
        }
        ranges.iter().next()?;
        let key = |segment: &Segment| (segment.lane, segment.small, segment.expandable);
        let mut pools = BTreeMap::new();
        for segment in ranges.iter() {
            pools.entry(key(segment)).or_insert((segment.address, Vec::new())).1.push(*segment);
        }
        // A range's front may be unmapped, and show only by being mapped later. Another range
        // would lie a whole device away.
        let near = if settings.expandable { trace.peaks().reserved } else { 0 };
        for run in trace.segments.iter().filter(|run| run.expandable) {
            if let Some((base, runs)) = pools.get_mut(&key(run))
                && let Some(gap) = runs[0].address.checked_sub(run.address)
                && gap < near
                && gap % settings.page_size(run.small) == 0
            {
                *base = run.address.min(*base);
            }
        }
        Some(Layout { pools: pools.into_values().collect(), blocks })
    }

    /// Builds it in empty `chunks`. A block that lies in no segment, or on another, is left out.
    pub fn build(
        &self,
        trace: &Trace,
        chunks: &mut Chunks,
        driver: &mut Driver,
    ) -> Vec<(BlockId, ChunkId)> {
        let mut mapped = Vec::new();
        for (base, segments) in &self.pools {
            let pool = chunks.pool(segments[0].lane, segments[0].small);
            if segments[0].expandable {
                let span = segments[segments.len() - 1].end() - base;
                let length = driver.range_length(segments[0].small, span);
                let range = chunks.add(pool, *base, length, true);
                cut_runs(chunks, range, segments, &mut mapped);
            } else {
                let add = |one: &Segment| chunks.add(pool, one.address, one.size, false);
                mapped.extend(segments.iter().map(add));
            }
        }
        let mut free = BTreeMap::new();
        for id in mapped {
            driver.reserve(chunks.range(id));
            let id = chunks.give(id, State::Free);
            free.insert(chunks[id].address, id);
        }
        let place = |&id: &BlockId| {
            Some((id, carve(chunks, &mut free, trace[id].address?, trace[id].size)?))
        };
        self.blocks.iter().filter_map(place).collect()
    }
}

/// Cuts the mapped runs of a pool out of its address range, and adds them to `mapped`.
fn cut_runs(chunks: &mut Chunks, range: ChunkId, runs: &[Segment], mapped: &mut Vec<ChunkId>) {
    let mut rest = Some(range);
    for run in runs {
        let Some(mut id) = rest else { return };
        let gap = run.address - chunks[id].address;
        if gap > 0
            && let Some(after) = chunks.cut(id, gap)
        {
            chunks.give(std::mem::replace(&mut id, after), State::Unmapped);
        }
        rest = chunks.cut(id, run.size);
        mapped.push(id);
    }
    if let Some(rest) = rest {
        chunks.give(rest, State::Unmapped);
    }
}

/// Cuts a block out of the free chunk that holds it. `free` maps addresses to those chunks.
fn carve(
    chunks: &mut Chunks,
    free: &mut BTreeMap<u64, ChunkId>,
    address: u64,
    size: u64,
) -> Option<ChunkId> {
    let (&start, &(mut id)) = free.range(..=address).next_back()?;
    if size == 0 || address + size > start + chunks[id].size {
        return None;
    }
    free.remove(&start);
    chunks.take(id);
    if address > start {
        let front = id;
        id = chunks.cut(front, address - start)?;
        free.insert(start, chunks.give(front, State::Free));
    }
    if let Some(rest) = chunks.cut(id, size) {
        free.insert(address + size, chunks.give(rest, State::Free));
    }
    Some(id)
}
