//! What a program has on a device from step to step. It is counted only for an error or a report.

use crate::size::Bytes;

/// See the module's description.
#[derive(Clone, Debug, Default)]
pub struct Census {
    /// Parameters and buffers.
    pub weights: Bytes,
    /// The weights that are trained. Their gradients take as much.
    pub trained: Bytes,
    /// What `fp8.convert(store_frozen=True)` would free.
    pub fp8_saving: Bytes,
    /// The weights' gradients that exist now.
    pub gradients: Bytes,
    /// The optimizers' state that exists now.
    pub state: Bytes,
    /// The rows of each embedding table.
    pub vocabularies: Vec<u64>,
    /// The one that is running, or else the one with the most to train.
    pub optimizer: Option<Optimizer>,
    /// Expandable segments are supported, and off.
    pub may_expand: bool,
}

/// One optimizer.
#[derive(Clone, Debug, Default)]
pub struct Optimizer {
    /// Its class.
    pub name: String,
    /// How many numbers it trains.
    pub elements: u64,
    /// Its largest weight.
    pub largest: Bytes,
    /// The state that it is sure to add.
    pub missing_state: Bytes,
    /// It takes `fused=True`, and was not given it.
    pub may_fuse: bool,
    /// It works on all weights at once, and takes `foreach=False`.
    pub may_loop: bool,
}
