//! Makes tiles.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::graph::Graph;
use crate::map::{RowMap, Run};
use crate::node::{Body, Node, Parts};

/// A tensor library.
pub trait Kernels<P: Parts> {
    /// Some rows of a matrix. It may be a view, so it is never written.
    type Tile: Clone;
    /// The library's own errors.
    type Error;

    /// Some `rows` of a tensor, or all of a constant.
    fn stored(
        &mut self,
        stored: &P::Stored,
        rows: Option<Range<u64>>,
    ) -> Result<Self::Tile, Self::Error>;

    /// All the rows of a node that is made whole.
    fn whole(&mut self, node: &Node<P>) -> Result<Self::Tile, Self::Error>;

    /// Runs `op` on tiles of so many `rows`.
    fn run(
        &mut self,
        op: &P::Op,
        rows: u64,
        inputs: Vec<Self::Tile>,
    ) -> Result<Self::Tile, Self::Error>;

    /// Present if `op` has to run on the same blocks of so many rows in every sweep.
    fn block_rows(&self, op: &P::Op) -> Option<u64>;

    /// Some of a tile's rows.
    fn narrow(&mut self, tile: &Self::Tile, rows: Range<u64>) -> Result<Self::Tile, Self::Error>;

    /// A new tile for so many `rows` of `node`. Unless it `is_zero`, all of them will be written.
    fn allocate(
        &mut self,
        node: &Node<P>,
        rows: u64,
        is_zero: bool,
    ) -> Result<Self::Tile, Self::Error>;

    /// Copies `runs` of rows into a new tile, or one that a product has made.
    fn copy(
        &mut self,
        to: &mut Self::Tile,
        from: &Self::Tile,
        runs: &[Run],
    ) -> Result<(), Self::Error>;
}

/// A tile that more than one node reads.
struct Shared<T> {
    rows: Range<u64>,
    tile: T,
    uses_left: u32,
}

/// Makes one tile of each root of a graph. What they share is made once, and goes at its last use.
pub struct Evaluator<'a, P: Parts, K: Kernels<P>> {
    graph: &'a Graph<P>,
    kernels: &'a mut K,
    tile_rows: u64,
    shared: FxHashMap<usize, Shared<K::Tile>>,
    given: FxHashMap<usize, (Range<u64>, K::Tile)>,
}

impl<'a, P: Parts, K: Kernels<P>> Evaluator<'a, P, K> {
    /// No node is asked for many more than `tile_rows` at once.
    pub(crate) fn new(graph: &'a Graph<P>, kernels: &'a mut K, tile_rows: u64) -> Self {
        let (shared, given) = Default::default();
        Evaluator { graph, kernels, tile_rows, shared, given }
    }

    /// `tile` has these `rows` of `node`.
    pub(crate) fn give(&mut self, node: &Node<P>, rows: Range<u64>, tile: K::Tile) {
        self.given.insert(node.id(), (rows, tile));
    }

    /// These `rows` of `node`.
    pub fn tile(&mut self, node: &Node<P>, rows: Range<u64>) -> Result<K::Tile, K::Error> {
        let covers = |it: &Shared<_>| it.rows.start <= rows.start && rows.end <= it.rows.end;
        let mut made = match self.shared.remove(&node.id()).filter(covers) {
            Some(made) => made,
            None => {
                let (rows, tile) = self.make(node, rows.clone())?;
                Shared { rows, tile, uses_left: self.graph.uses(node) }
            }
        };
        let tile = match made.rows == rows || matches!(node.body, Body::Constant(_)) {
            true => made.tile.clone(),
            false => {
                let start = made.rows.start;
                self.kernels.narrow(&made.tile, rows.start - start..rows.end - start)?
            }
        };
        made.uses_left = made.uses_left.saturating_sub(1);
        if made.uses_left > 0 {
            self.shared.insert(node.id(), made);
        }
        Ok(tile)
    }

    /// A tile with at least these `rows`, and the rows that it has.
    fn make(
        &mut self,
        node: &Node<P>,
        rows: Range<u64>,
    ) -> Result<(Range<u64>, K::Tile), K::Error> {
        let given = self.given.get(&node.id());
        if let Some(given) = given.filter(|(own, _)| own.start <= rows.start && rows.end <= own.end)
        {
            return Ok(given.clone());
        }
        Ok(match &node.body {
            Body::Stored(stored) => (rows.clone(), self.kernels.stored(stored, Some(rows))?),
            Body::Constant(stored) => (0..u64::MAX, self.kernels.stored(stored, None)?),
            Body::Whole(..) => (0..node.rows, self.kernels.whole(node)?),
            Body::Pick(map) => (rows.clone(), self.pick(node, map, rows)?),
            Body::Op(op, grain) => match self.kernels.block_rows(op) {
                Some(block) => (rows.clone(), self.by_blocks(node, op, rows, block)?),
                None => {
                    let rows = grain.widen(rows, node.rows);
                    (rows.clone(), self.run(node, op, rows)?)
                }
            },
        })
    }

    fn run(&mut self, node: &Node<P>, op: &P::Op, rows: Range<u64>) -> Result<K::Tile, K::Error> {
        let inputs = node.inputs.iter().map(|input| self.tile(input, rows.clone()));
        let inputs = inputs.collect::<Result<_, _>>()?;
        self.kernels.run(op, rows.end - rows.start, inputs)
    }

    fn by_blocks(
        &mut self,
        node: &Node<P>,
        op: &P::Op,
        rows: Range<u64>,
        block: u64,
    ) -> Result<K::Tile, K::Error> {
        let mut tile = self.kernels.allocate(node, rows.end - rows.start, false)?;
        for first in (rows.start - rows.start % block..rows.end).step_by(block as usize) {
            let made = self.run(node, op, first..node.rows.min(first + block))?;
            let (start, end) = (first.max(rows.start), rows.end.min(first + block));
            let (to, from) = (start - rows.start, start - first);
            self.kernels.copy(
                &mut tile,
                &made,
                &[Run { to, source: 0, from, length: end - start }],
            )?;
        }
        Ok(tile)
    }

    fn pick(
        &mut self,
        node: &Node<P>,
        map: &RowMap,
        rows: Range<u64>,
    ) -> Result<K::Tile, K::Error> {
        let count = rows.end - rows.start;
        let mut runs: Vec<Run> = map.runs_in(rows).collect();
        if let [Run { source, from, length, .. }] = runs[..]
            && length == count
        {
            return self.tile(&node.inputs[source], from..from + length);
        }
        let is_full = runs.iter().map(|run| run.length).sum::<u64>() == count;
        let mut tile = self.kernels.allocate(node, count, !is_full)?;
        // Rows that lie close together in their source are made together, with those between them.
        let span = self.tile_rows.max(count);
        runs.sort_by_key(|run| (run.source, run.from));
        let mut rest = &mut runs[..];
        while let Some(&Run { source, from: start, .. }) = rest.first() {
            let is_near =
                |run: &&Run| run.source == source && run.from + run.length <= start + span;
            let (near, far) = rest.split_at_mut(rest.iter().take_while(is_near).count());
            let end = near.iter().map(|run| run.from + run.length).max().unwrap_or(start);
            near.iter_mut().for_each(|run| run.from -= start);
            let made = self.tile(&node.inputs[source], start..end)?;
            self.kernels.copy(&mut tile, &made, near)?;
            rest = far;
        }
        Ok(tile)
    }
}
