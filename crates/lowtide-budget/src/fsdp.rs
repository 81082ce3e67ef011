//! Barriers around sharded *units*, whose weights exist only during their own forward and backward.
//!
//! A value that leaves the unit that made it becomes a root. So no replay crosses into another
//! unit, none needs a collective, and each rank is free to follow its own plan.

use lowtide_plan::ValueId;
use slotmap::SecondaryMap;

/// Numbers each call of a unit's forward from 1. The code outside all units is 0.
#[derive(Default)]
pub(crate) struct Units {
    /// The caller's key and the number of each call that is running, outermost first.
    running: Vec<(usize, u64)>,
    calls: u64,
    makers: SecondaryMap<ValueId, u64>,
}

impl Units {
    pub fn current(&self) -> u64 {
        self.running.last().map_or(0, |&(_, call)| call)
    }

    pub fn enter(&mut self, key: usize) {
        if self.running.last().is_none_or(|&(open, _)| open != key) {
            self.calls += 1;
            self.running.push((key, self.calls));
        }
    }

    /// That unit has returned, and so have any inside it. False if it was not running.
    pub fn leave(&mut self, key: usize) -> bool {
        let index = self.running.iter().rposition(|&(open, _)| open == key);
        index.map(|index| self.running.truncate(index)).is_some()
    }

    pub fn leave_all(&mut self) {
        self.running.clear();
    }

    /// A recorded op has made `id`.
    pub fn add(&mut self, id: ValueId) {
        self.running.last().map(|&(_, call)| self.makers.insert(id, call));
    }

    /// Whether `id` can be replayed while the call `running` has its weights.
    pub fn may_replay(&self, id: ValueId, running: u64) -> bool {
        self.makers.get(id).is_none_or(|&maker| maker == running)
    }
}
