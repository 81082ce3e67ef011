//! Starting from the layout that a recording found.

use std::collections::BTreeMap;

use super::{Allocator, Placed, Settings};
use crate::chunks::{ChunkId, PoolId, State};
use crate::ranges::Ranges;
use crate::timeline::{Action, BlockId, Segment, Trace};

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
}

impl Allocator {
    /// Takes on a layout. A block that lies in no segment, or on another, is left out of the result.
    pub(super) fn adopt(&mut self, trace: &Trace, layout: &Layout) -> Vec<(BlockId, Placed)> {
        let mut mapped = Vec::new();
        for (base, segments) in &layout.pools {
            let pool = self.chunks.pool(segments[0].lane, segments[0].small);
            if segments[0].expandable {
                self.adopt_runs(pool, *base, segments, &mut mapped);
            } else {
                let add = |one: &Segment| self.chunks.add(pool, one.address, one.size, false);
                mapped.extend(segments.iter().map(add));
            }
        }
        let mut free = BTreeMap::new();
        for id in mapped {
            self.count_reserved(id);
            let id = self.chunks.give(id, State::Free);
            free.insert(self.chunks[id].address, id);
        }
        let place =
            |&id: &BlockId| Some((id, self.carve(&mut free, trace[id].address?, trace[id].size)?));
        layout.blocks.iter().filter_map(place).collect()
    }

    /// Lays one address range over the mapped runs of a pool, and adds these to `mapped`.
    fn adopt_runs(&mut self, pool: PoolId, base: u64, runs: &[Segment], mapped: &mut Vec<ChunkId>) {
        let length = self.range_length(pool, runs[runs.len() - 1].end() - base);
        let mut rest = Some(self.chunks.add(pool, base, length, true));
        for run in runs {
            let Some(mut id) = rest else { return };
            let gap = run.address - self.chunks[id].address;
            if gap > 0
                && let Some(after) = self.chunks.cut(id, gap)
            {
                self.chunks.give(std::mem::replace(&mut id, after), State::Unmapped);
            }
            rest = self.chunks.cut(id, run.size);
            mapped.push(id);
        }
        if let Some(rest) = rest {
            self.chunks.give(rest, State::Unmapped);
        }
    }

    /// Cuts a block out of the free chunk that holds it. `free` maps addresses to those chunks.
    fn carve(
        &mut self,
        free: &mut BTreeMap<u64, ChunkId>,
        address: u64,
        size: u64,
    ) -> Option<Placed> {
        let (&start, &(mut id)) = free.range(..=address).next_back()?;
        if size == 0 || address + size > start + self.chunks[id].size {
            return None;
        }
        free.remove(&start);
        self.chunks.take(id);
        if address > start {
            let front = id;
            id = self.chunks.cut(front, address - start)?;
            free.insert(start, self.chunks.give(front, State::Free));
        }
        if let Some(rest) = self.chunks.cut(id, size) {
            free.insert(address + size, self.chunks.give(rest, State::Free));
        }
        self.active += size;
        Some(Placed { address, size, chunk: id })
    }
}
