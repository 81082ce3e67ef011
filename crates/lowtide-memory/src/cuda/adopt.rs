//! Starting from the layout that a recording found.

use std::collections::BTreeMap;

use super::{Allocator, Placed};
use crate::chunks::{ChunkId, PoolId, State};
use crate::timeline::{BlockId, Segment, Trace};

impl Allocator {
    /// Takes on `segments`, which are disjoint and in order, with the `blocks` that lie in them.
    /// A block that lies in none, or on top of another, is left out of the result.
    pub(super) fn adopt(
        &mut self,
        trace: &Trace,
        segments: &[Segment],
        blocks: &[BlockId],
    ) -> Vec<(BlockId, Placed)> {
        let mut pools = BTreeMap::<_, Vec<Segment>>::new();
        for segment in segments {
            let key = (segment.lane, segment.small, segment.expandable);
            pools.entry(key).or_default().push(*segment);
        }
        let mut mapped = Vec::new();
        for ((lane, small, expandable), segments) in pools {
            let pool = self.chunks.pool(lane, small);
            if expandable {
                self.adopt_runs(pool, &segments, &mut mapped);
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
        blocks.iter().filter_map(place).collect()
    }

    /// Lays one address range over the mapped runs of a pool, and adds these to `mapped`.
    fn adopt_runs(&mut self, pool: PoolId, runs: &[Segment], mapped: &mut Vec<ChunkId>) {
        let (base, end) = (runs[0].address, runs[runs.len() - 1].end());
        let length = self.range_length(pool, end - base);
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
