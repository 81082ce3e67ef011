//! Fences around sharded *units*, whose weights exist only during their own forward and backward.
//!
//! A value that leaves the unit that made it becomes a root. So no replay crosses into another
//! unit, none needs a collective, and each rank is free to follow its own plan.

use lowtide_plan::ValueId;

use crate::backend::{Backend, Done};
use crate::tape::Tape;

/// One call of a unit's forward. The default is the code outside all units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Unit(u64);

impl Unit {
    /// Whether what this unit made can be replayed while `running` has its weights.
    pub fn is_open_to(self, running: Unit) -> bool {
        self == Unit::default() || self == running
    }
}

impl<B: Backend> Tape<B> {
    /// The unit that the caller knows as `key` is about to gather `bytes` of weights and run.
    pub fn enter_unit(&mut self, key: usize, bytes: u64) -> Done<(), B> {
        if self.units.last().is_none_or(|&(open, _)| open != key) {
            self.next_serial += 1;
            self.units.push((key, Unit(self.next_serial)));
        }
        self.sample()?;
        self.make_room(bytes)
    }

    /// That unit is returning, and so have any inside it. Its weights come back when backward reaches
    /// the node `last_output`, so what later nodes saved, as for an auxiliary loss, has to stay.
    pub fn leave_unit(&mut self, key: usize, last_output: u64) -> Done<(), B> {
        let Some(index) = self.units.iter().rposition(|&(open, _)| open == key) else {
            return Ok(());
        };
        let unit = self.unit();
        self.units.truncate(index);
        let late = self.saved.newest().take_while(|it| it.node > last_output && it.unit == unit);
        let mut late: Vec<_> =
            late.filter_map(|it| it.value).filter(|&id| !self.is_root(id)).collect();
        late.sort_unstable();
        late.dedup();
        self.restore_and_pin(&late)
    }

    pub(crate) fn unit(&self) -> Unit {
        self.units.last().map(|&(_, unit)| unit).unwrap_or_default()
    }

    /// The running code is about to read or save `id`.
    pub(crate) fn fence(&mut self, id: ValueId) {
        if !self.entries[id].unit.is_open_to(self.unit()) && !self.is_root(id) {
            self.pin(id);
        }
    }
}
