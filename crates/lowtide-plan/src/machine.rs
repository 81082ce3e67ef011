//! What eviction and replay act on: a running step, or the planner's simulation.

use lowtide_units::Bytes;

use crate::graph::{Graph, Locks, OpId, ValueId};

/// Something that holds values and can run their ops.
pub trait Machine {
    /// Why an op or a release failed.
    type Error;

    /// The values and where they are.
    fn graph(&self) -> &Graph;

    /// The same graph, for locking values.
    fn locks(&mut self) -> Locks<'_>;

    /// By how many bytes the limit would be passed if `need` more were allocated.
    fn excess(&mut self, need: Bytes) -> Result<Bytes, Self::Error>;

    /// Roughly how many ops away the next use of `value` is, leaving replays aside.
    fn distance(&self, value: ValueId) -> Option<u64>;

    /// Whether `value` has had its first run, and may yet be needed or lead to something needed.
    fn is_in_play(&self, _value: ValueId) -> bool {
        true
    }

    /// How much the absent values made from a candidate count in its favour.
    fn downstream_weight(&self) -> f64 {
        1.0
    }

    /// All scores are renewed once about one candidate in this many has changed.
    fn renews_every(&self) -> usize {
        8
    }

    /// Choosing what to evict or replay has looked at so many ops.
    fn note_steps(&self, _steps: u64) {}

    /// Whether to hold on to a value that the current replay has finished with.
    fn worth_keeping(&self, value: ValueId) -> bool;

    /// Frees a value that can be made again.
    fn evict(&mut self, value: ValueId) -> Result<(), Self::Error>;

    /// Runs `op`, whose inputs are resident, and makes its absent results private.
    ///
    /// The `consumed` inputs are overwritten where they lie and become absent.
    fn run(&mut self, op: OpId, consumed: &[ValueId]) -> Result<(), Self::Error>;
}
