//! A matrix that is known by how to make its rows.

use std::ops::Range;
use std::sync::Arc;

use crate::map::RowMap;

/// Evaluating a node recurses, on threads whose stacks may be small.
const DEEPEST: u32 = 96;
/// A chain that would take more ops than this for one tile is not worth deferring.
const MOST_OPS: u32 = 1 << 12;
/// A tile of shuffled rows takes about this many tiles of their source.
const SCATTERED: u32 = 64;

/// What the tensor library keeps in nodes.
pub trait Parts {
    /// A type and a device.
    type Kind;
    /// A tensor that exists.
    type Stored;
    /// A row-wise op.
    type Op;
    /// The whole result of an op, for as long as that is kept.
    type Cache;

    /// Whether it is a matrix product, whose result is always a new tensor.
    fn multiplies(op: &Self::Op) -> bool;

    /// Whether a tile of the one can hold rows of the other.
    fn are_alike(first: &Self::Kind, second: &Self::Kind) -> bool;
}

/// The tiles on which an op gives the bits that it gives on the whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grain {
    /// They start on a multiple of this many rows.
    pub alignment: u64,
    /// They have at least this many.
    pub least: u64,
}

impl Grain {
    /// Any tile will do.
    pub const ANY: Grain = Grain { alignment: 1, least: 1 };

    /// The smallest such tile around `rows`, in a matrix of `total` rows.
    pub fn widen(self, rows: Range<u64>, total: u64) -> Range<u64> {
        let start = rows.start.min(total.saturating_sub(self.least));
        let start = start - start % self.alignment;
        start..rows.end.max(start + self.least).min(total)
    }
}

/// How a node's rows are made.
pub enum Body<P: Parts> {
    /// They are those of a tensor.
    Stored(P::Stored),
    /// It has none: every tile gets the whole tensor, as with a weight or a scalar.
    Constant(P::Stored),
    /// An op makes them from the same rows of the inputs.
    Op(P::Op, Grain),
    /// They are rows of the inputs, or zeros.
    Pick(RowMap),
    /// An op makes all of them at once, from constants.
    Whole(P::Op, P::Cache),
}

/// See the module's description. It never changes.
pub struct Node<P: Parts> {
    /// Its type and device.
    pub kind: P::Kind,
    /// How many rows it has.
    pub rows: u64,
    /// The elements in each.
    pub width: u64,
    /// The bytes of each element.
    pub item_bytes: u64,
    /// How they are made.
    pub body: Body<P>,
    /// What they are made from.
    pub inputs: Vec<Arc<Node<P>>>,
    depth: u32,
    /// For one tile, if nothing were shared.
    ops: u32,
}

impl<P: Parts> Node<P> {
    /// `shape` is its rows, its width and the bytes of an element.
    pub fn new(
        kind: P::Kind,
        (rows, width, item_bytes): (u64, u64, u64),
        body: Body<P>,
        inputs: Vec<Arc<Node<P>>>,
    ) -> Arc<Node<P>> {
        let depth = 1 + inputs.iter().map(|it| it.depth).max().unwrap_or(0);
        let each = inputs.iter().map(|it| it.ops);
        let ops = match &body {
            Body::Pick(map) if map.is_scattered() => {
                each.max().unwrap_or(0).saturating_mul(SCATTERED)
            }
            Body::Pick(_) => each.max().unwrap_or(0),
            _ => each.fold(0, u32::saturating_add),
        };
        let ops = ops.saturating_add(1);
        Arc::new(Node { kind, rows, width, item_bytes, body, inputs, depth, ops })
    }

    /// Whether its chain is so long that it should be made, and not extended.
    pub fn is_too_long(&self) -> bool {
        self.depth > DEEPEST || self.ops > MOST_OPS
    }

    /// Whether it is a matrix product that runs on tiles.
    pub fn multiplies(&self) -> bool {
        matches!(&self.body, Body::Op(op, _) if P::multiplies(op))
    }

    /// The bytes of one row.
    pub fn row_bytes(&self) -> u64 {
        self.width * self.item_bytes
    }

    /// The same, unless its rows exist without being made.
    pub(crate) fn made_row_bytes(&self) -> u64 {
        if matches!(self.body, Body::Op(..) | Body::Pick(_)) { self.row_bytes() } else { 0 }
    }

    /// The bytes of all of them.
    pub fn bytes(&self) -> u64 {
        self.rows * self.row_bytes()
    }

    pub(crate) fn id(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }
}
