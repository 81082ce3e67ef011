//! The size of each block, from its address and the allocator's rule for splitting.

use std::collections::BTreeMap;

use super::history::Draft;
use crate::cuda::SMALL_REQUEST;
use crate::ranges::Ranges;
use crate::trace::{Action, BlockId, Segment};

/// Gives each block its whole size, and the lane of its segment.
pub(super) fn settle(draft: &mut Draft) {
    let mut occupancy = Occupancy::default();
    let opening = draft.trace.opening;
    // An older block's size depends on its neighbours, so all of them are placed first.
    for event in &draft.trace.events[..opening] {
        if let Action::Alloc(id) = event.action {
            occupancy.insert(draft, id);
        }
    }
    for index in 0..draft.trace.events.len() {
        match draft.trace.events[index].action {
            Action::Reserve(id) => occupancy.ranges.insert(draft.trace[id]),
            Action::Release(id) => _ = occupancy.ranges.remove(&draft.trace[id]),
            Action::Alloc(id) => occupancy.place(draft, id, index < opening),
            Action::Free(id) => {
                _ = draft.trace[id].address.and_then(|at| occupancy.blocks.remove(&at))
            }
            _ => {}
        }
    }
    mark_small_runs(draft);
}

#[derive(Default)]
struct Occupancy {
    ranges: Ranges,
    /// The live blocks that can keep a remainder: the large ones.
    blocks: BTreeMap<u64, BlockId>,
    /// Whether any older block's size is a guess.
    has_guesses: bool,
}

impl Occupancy {
    fn insert(&mut self, draft: &Draft, id: BlockId) {
        let block = &draft.trace[id];
        if let Some(address) = block.address.filter(|_| block.requested > SMALL_REQUEST) {
            self.blocks.insert(address, id);
        }
    }

    fn place(&mut self, draft: &mut Draft, id: BlockId, older: bool) {
        let block = draft.trace[id];
        let Some(address) = block.address else { return };
        let exact = draft.facts[id.0 as usize].exact;
        let mut size = draft.settings.round(block.requested);
        match self.ranges.containing(address).copied() {
            None => draft.complete = false,
            Some(home) => {
                draft.trace[id].lane = home.lane;
                if size > SMALL_REQUEST && !home.expandable {
                    let next = self.blocks.range(address + 1..).next();
                    let room = next.map_or(home.end(), |(&at, _)| at.min(home.end())) - address;
                    draft.complete &= room >= block.requested;
                    size = draft.settings.block_size(size, room, false);
                    self.has_guesses |= older && !exact;
                    if !older && self.has_guesses {
                        self.reveal_tail(draft, &home, address);
                    }
                    self.insert(draft, id);
                }
            }
        }
        if !exact {
            draft.trace[id].size = size.max(block.requested);
        }
    }

    /// A request takes the front of a free block, so the block before it ends just there.
    fn reveal_tail(&self, draft: &mut Draft, home: &Segment, address: u64) {
        if let Some((&start, &id)) = self.blocks.range(home.address..address).next_back()
            && !draft.facts[id.0 as usize].exact
        {
            let size = &mut draft.trace[id].size;
            if (*size..=*size + SMALL_REQUEST).contains(&(address - start)) {
                *size = address - start;
            }
        }
    }
}

/// An expandable run of any length may be of the small pool. The blocks near it tell.
fn mark_small_runs(draft: &mut Draft) {
    let trace = &mut draft.trace;
    let mut runs = BTreeMap::new();
    for (index, run) in
        trace.segments.iter().enumerate().filter(|(_, it)| it.expandable && !it.small)
    {
        runs.insert(run.address, index);
    }
    for block in trace.blocks.iter().filter(|block| block.requested <= SMALL_REQUEST) {
        if let Some(address) = block.address
            && let Some((_, &index)) = runs.range(..=address).next_back()
        {
            let run = &mut trace.segments[index];
            run.small |= address < run.end();
        }
    }
}
