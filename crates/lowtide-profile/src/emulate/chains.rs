//! The memory of emulated steps if a budget tiled their logits.
//!
//! A chain begins at a product that makes logits, and takes in the wide results of row-wise ops on
//! them. Those have no memory. The product is held once, for as long as its chain lives, and its
//! gradient is written over it. Any other use of a chain might make it whole, and ends the count.

use std::sync::Arc;

use lowtide_ops::rows::{Along, RowOp, least_rows_of_a_sum};
use lowtide_tile::{
    Count, Counted, Role, Widths, is_in_order, is_worth_tiling, smallest_tile, tile_bytes,
};
use lowtide_units::Bytes;
use rustc_hash::FxHashMap;

use super::floor::Usage;
use super::{Call, Operand, rounded};

/// The most that a supported GPU has.
const MULTIPROCESSORS: u64 = 188;

/// A storage that a budget would defer.
struct Deferred {
    bytes: u64,
    width: u64,
    is_gradient: bool,
    products: Vec<Arc<Counted>>,
}

/// What an op comes to.
struct Lifted {
    /// Its first result, unless that is an ordinary tensor.
    deferred: Option<Deferred>,
    /// What it takes while it runs.
    tiles: u64,
}

/// See the module's description.
#[derive(Default)]
pub(crate) struct Chains {
    /// Products may be tiled too.
    pub is_inexact: bool,
    widths: Widths,
    deferred: FxHashMap<u64, Deferred>,
    deferred_bytes: u64,
    products: Count,
    has_begun: bool,
    is_broken: bool,
}

impl Chains {
    /// Whether something would be tiled, and all of it is known to.
    pub fn are_sure(&self) -> bool {
        self.has_begun && !self.is_broken
    }

    pub fn defers(&self, key: u64) -> bool {
        self.deferred.contains_key(&key)
    }

    /// What is in use, where the plain step has these `bytes`.
    pub fn in_use(&self, bytes: u64) -> u64 {
        (bytes + self.products.get().0).saturating_sub(self.deferred_bytes)
    }

    /// Something reads this storage around the dispatcher.
    pub fn make_whole(&mut self, key: u64) {
        self.is_broken |= self.defers(key);
    }

    /// A gradient that outlives its backward is whole.
    pub fn end_backward(&mut self) {
        self.is_broken |= self.deferred.values().any(|it| it.is_gradient);
    }

    pub fn release(&mut self, key: u64) {
        self.deferred_bytes -= self.deferred.remove(&key).map_or(0, |it| it.bytes);
    }

    /// Returns what `call` uses, given its `plain` usage.
    pub fn follow(&mut self, call: &Call<'_>, plain: Usage) -> Usage {
        let before = self.in_use(plain.before);
        let reads_chain = call.inputs.iter().any(|it| self.defers(it.key));
        let products = self.products.get().0;
        let lifted = if reads_chain { self.extend(call) } else { self.begin(call) };
        self.is_broken |= reads_chain && lifted.is_none();
        let Some(Lifted { deferred, tiles }) = lifted else {
            return Usage { before, peak: self.in_use(plain.peak) };
        };
        let grown = self.products.get().0 - products;
        if let Some((deferred, result)) = deferred.zip(call.outputs.first()) {
            self.release(result.key);
            self.deferred_bytes += deferred.bytes;
            self.deferred.insert(result.key, deferred);
        }
        let results = call.fresh_results().filter(|it| !self.defers(it.key));
        Usage { before, peak: before + grown + tiles + results.map(|it| it.bytes).sum::<u64>() }
    }

    /// An op on plain tensors may make logits, or in backward the start of their gradient.
    fn begin(&mut self, call: &Call<'_>) -> Option<Lifted> {
        let (result, is_backward) = (call.outputs.first()?, call.node.is_some());
        let (rows, width) = rows_of(result)?;
        let products = match call.rows.filter(|_| call.may_tile)? {
            RowOp::Embedding => {
                self.widths.note_vocabulary(call.inputs.first()?.shape.sizes[0] as u64);
                return None;
            }
            RowOp::Along(_, Along::Softmax | Along::LogSumExp) if call.name.contains("log") => {
                self.widths.note_loss(width);
                return None;
            }
            RowOp::Product(left) if !is_backward => {
                let (left, right) = (call.inputs.get(left)?, call.inputs.get(left + 1)?);
                let role = self.widths.note_product(rows_of(left)?.1, width);
                (role == Some(Role::Logits) && is_worth_tiling(rows, width)).then_some(())?;
                self.has_begun = true;
                let held = self.held_of(result, right) + left.bytes;
                vec![Arc::new(self.products.add(Bytes(held)))]
            }
            // It is made over the logits that its chain, which is still alive, was made from.
            RowOp::Constant(_) | RowOp::Pads if is_backward && is_worth_tiling(rows, width) => {
                products_of(self.deferred.values().filter(|it| it.width == width))?
            }
            _ => return None,
        };
        let deferred =
            Deferred { bytes: rounded(result.bytes), width, is_gradient: is_backward, products };
        Some(Lifted { deferred: Some(deferred), tiles: 0 })
    }

    /// Tiling a product pays only if it saves a quarter, after its weight's gradient in float32.
    fn held_of(&self, product: &Operand, weight: &Operand) -> u64 {
        let sums = 4 * weight.shape.elements();
        let tiles = rows_of(product).map_or(0, |(rows, width)| least_tile(rows, width, 0));
        let pays = sums + tiles <= product.bytes / 4 * 3 && product.shape.sizes.len() == 2;
        if self.is_inexact && pays { sums + tiles } else { product.bytes }
    }

    /// `None` unless a budget is sure to tile this op on a chain.
    fn extend(&mut self, call: &Call<'_>) -> Option<Lifted> {
        let own = || call.inputs.iter().filter_map(|it| Some((it, self.deferred.get(&it.key)?)));
        let (op, result) = (call.rows.filter(|_| call.may_tile)?, call.outputs.first()?);
        let (operand, first) = own().next()?;
        let (width, is_exact) = (first.width, !self.is_inexact);
        let rank = operand.shape.sizes.len() as i64;
        let is_along_rows = matches!(call.dims[..], [it] if it == -1 || it == rank - 1);
        let are_rows =
            own().all(|(it, _)| is_in_order(&it.shape) && rows_of(it).is_some_and(|it| it.1 > 1));
        let mut least_rows = 0;
        let is_tiled = match op {
            RowOp::View => return Some(Lifted { deferred: None, tiles: 0 }),
            RowOp::Product(_) => call.node.is_some(),
            _ if !are_rows => false,
            RowOp::Pointwise { is_exact: keeps_bits } => keeps_bits || !is_exact,
            RowOp::Along(_, Along::Sum | Along::Mean) if !is_exact => true,
            RowOp::Along(_, Along::Sum | Along::LogSumExp) => {
                least_rows = least_rows_of_a_sum(width, MULTIPROCESSORS);
                is_along_rows
            }
            RowOp::Along(_, along) => {
                along != Along::Mean
                    && (is_along_rows || call.name == "topk" && call.dims.is_empty())
            }
            RowOp::Joins(_) => !is_along_rows,
            RowOp::Embedding => false,
            RowOp::Logical | RowOp::Nll | RowOp::NllBackward | RowOp::Constant(_) => true,
            RowOp::Pads => true,
            // Only a mask is sure to pick no row twice.
            RowOp::Index | RowOp::IndexPut => {
                call.inputs.iter().all(|it| self.defers(it.key) || it.shape.item_bytes == 1)
            }
        };
        // A write to a view can make the gradient whole.
        let may_write = |it: &Operand| self.defers(it.key) && !it.is_view;
        (is_tiled && call.inputs.iter().all(|it| !it.is_written || may_write(it))).then_some(())?;

        let is_wide = rows_of(result).is_some_and(|it| it.1 >= width / 8);
        let products = products_of(own().map(|it| it.1))?;
        let is_gradient = call.node.is_some();
        let deferred = Deferred { bytes: rounded(result.bytes), width, is_gradient, products };
        let stays = is_wide && call.outputs.len() == 1 && !matches!(op, RowOp::Product(_));
        let rows = first.bytes / operand.shape.item_bytes / width;
        Some(Lifted {
            deferred: stays.then_some(deferred),
            tiles: least_tile(rows, width, least_rows),
        })
    }
}

/// Each product that any of `chains` was made from, once.
fn products_of<'a>(chains: impl Iterator<Item = &'a Deferred>) -> Option<Vec<Arc<Counted>>> {
    let mut products: Vec<_> = chains.flat_map(|it| it.products.clone()).collect();
    products.sort_by_key(Arc::as_ptr);
    products.dedup_by_key(|it| Arc::as_ptr(it));
    (!products.is_empty()).then_some(products)
}

/// The number of its rows, and their width.
fn rows_of(operand: &Operand) -> Option<(u64, u64)> {
    let width = *operand.shape.sizes.last()? as u64;
    Some((operand.shape.elements().checked_div(width)?, width))
}

fn least_tile(rows: u64, width: u64, least_rows: u64) -> u64 {
    tile_bytes(smallest_tile(rows).max(least_rows.min(rows)), width).0
}
