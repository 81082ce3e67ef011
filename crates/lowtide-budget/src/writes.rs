//! Chooses how to keep history true when a root is about to be written.
//!
//! An op's input means the value *at that time*. So either the root is copied, or what was made from
//! it becomes roots too. An optimizer's step writes every weight while one unused head is still
//! saved, and there the second is far cheaper. A write to a small cache is the opposite. So copies go
//! on until they have cost what the second would, which is never worse than twice the better choice.

use lowtide_plan::ValueId;
use lowtide_tape::{Backend, Store};
use lowtide_units::Bytes;
use rustc_hash::FxHashSet;

use crate::fsdp::Units;

#[derive(Default)]
pub(crate) struct Writes {
    /// The bytes of roots copied, less the bytes made roots instead.
    credit: Bytes,
}

impl Writes {
    /// The nearest resident or saved values made from `root`, if those should become roots. `None`
    /// if that is dearer than the copies so far, or needs weights that are sharded now.
    pub fn descendants_to_keep<B: Backend>(
        &mut self,
        store: &Store<B>,
        units: &Units,
        root: ValueId,
        is_recording: bool,
    ) -> Option<Vec<ValueId>> {
        let graph = store.graph();
        self.credit += graph[root].bytes();
        let (mut nearest, mut cost) = (Vec::new(), Bytes::ZERO);
        let (mut stack, mut seen) = (vec![root], FxHashSet::default());
        while let Some(id) = stack.pop() {
            let made = graph[id].readers().flat_map(|op| graph[op].results());
            for next in made.filter(|&next| seen.insert(next)) {
                let is_resident = graph[next].is_resident();
                if !is_resident && !store.is_saved(next) {
                    stack.push(next);
                    continue;
                }
                // After backward, nothing would free a resident value anyway.
                if !is_resident || is_recording {
                    cost += graph[next].bytes();
                }
                if cost > self.credit || !(is_resident || units.may_replay(next, units.current())) {
                    return None;
                }
                nearest.push(next);
            }
        }
        self.credit -= cost;
        Some(nearest)
    }
}
