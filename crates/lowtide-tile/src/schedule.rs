//! The order in which a sweep makes its tiles.
//!
//! A matrix product needs many rows to be fast, and the ops between two products do not. So those
//! may run on *strips* of a tile, and write their result over the first product's.

use std::ops::Range;
use std::sync::Arc;

use lowtide_units::Bytes;
use rustc_hash::FxHashSet;

use crate::evaluate::{Evaluator, Kernels};
use crate::graph::Graph;
use crate::map::Run;
use crate::node::{Node, Parts};
use crate::sizing::Demand;

/// Nodes whose tiles are wanted together.
pub struct Reading<'a, P: Parts> {
    /// They have the same rows as those of each other reading.
    pub nodes: &'a [Arc<Node<P>>],
    /// Their tiles are the factors of a product.
    pub multiplies: bool,
}

/// See the module's description.
pub struct Schedule<P: Parts> {
    graph: Graph<P>,
    rows: u64,
    readings: usize,
    strips: Option<Strips<P>>,
}

struct Strips<P: Parts> {
    /// The products that come first.
    sources: Vec<Arc<Node<P>>>,
    /// What later products read, and the source that it is written over.
    factor: Option<(Arc<Node<P>>, usize)>,
    /// Whether each reading is made by strips.
    is_inner: Vec<bool>,
    inner: Graph<P>,
}

impl<P: Parts> Strips<P> {
    fn of(readings: &[Reading<'_, P>], graph: &Graph<P>, rows: u64) -> Option<Strips<P>> {
        let (mut multiplied, mut late) = (FxHashSet::default(), FxHashSet::default());
        let (mut sources, mut factors) = (Vec::new(), Vec::new());
        for node in graph.nodes() {
            let follows = node.inputs.iter().any(|it| multiplied.contains(&it.id()));
            match (node.multiplies(), follows) {
                (true, true) => factors.extend(&node.inputs),
                (true, false) => sources.push(node.clone()),
                _ => {}
            }
            multiplied.extend((follows || node.multiplies()).then(|| node.id()));
            let is_late = node.inputs.iter().any(|it| late.contains(&it.id()));
            late.extend((is_late || (follows && node.multiplies())).then(|| node.id()));
        }
        factors.extend(readings.iter().filter(|it| it.multiplies).flat_map(|it| it.nodes));
        factors.retain(|it| multiplied.contains(&it.id()));
        factors.dedup_by_key(|it| it.id());
        if sources.is_empty() || factors.len() > 1 || sources.iter().any(|it| it.rows != rows) {
            return None;
        }

        let is_inner = |it: &Reading<'_, P>| {
            !it.multiplies && it.nodes.iter().all(|node| !late.contains(&node.id()))
        };
        let roots = || readings.iter().filter(|it| is_inner(it)).flat_map(|it| it.nodes);
        let inner = Graph::of(roots().chain(factors.first().copied()));
        let factor = match factors.first() {
            Some(&factor) => {
                let is_fit = |source: &Arc<Node<P>>| {
                    P::are_alike(&source.kind, &factor.kind)
                        && inner.may_overwrite(factor, source)
                        && roots().all(|root| inner.reads_in_place(root, source))
                };
                Some((factor.clone(), sources.iter().position(is_fit)?))
            }
            None => None,
        };
        let strips =
            Strips { sources, factor, is_inner: readings.iter().map(is_inner).collect(), inner };
        // They cost launches, so they have to save much.
        (strips.row_bytes() * 2 < strips.inner.demand().row_bytes).then_some(strips)
    }

    fn row_bytes(&self) -> Bytes {
        Bytes(self.sources.iter().map(|it| it.row_bytes()).sum())
    }
}

impl<P: Parts> Schedule<P> {
    /// There has to be at least one reading.
    pub fn of(readings: &[Reading<'_, P>]) -> Schedule<P> {
        let (graph, rows) =
            (Graph::of(readings.iter().flat_map(|it| it.nodes)), readings[0].nodes[0].rows);
        let strips = Strips::of(readings, &graph, rows);
        Schedule { graph, rows, readings: readings.len(), strips }
    }

    /// All the nodes.
    pub fn graph(&self) -> &Graph<P> {
        &self.graph
    }

    /// What it asks of its tiles, on the host or on an accelerator.
    pub fn demand(&self, is_on_host: bool) -> Demand {
        let multiplies = self.graph.nodes().iter().any(|it| it.multiplies());
        let mut demand = Demand { is_on_host, multiplies, ..self.graph.demand() };
        if let Some(strips) = &self.strips {
            let inner: FxHashSet<_> = strips.inner.nodes().iter().map(|it| it.id()).collect();
            let outer = self.graph.nodes().iter().filter(|it| !inner.contains(&it.id()));
            let factors = Graph::of(strips.sources.iter().flat_map(|it| &it.inputs));
            demand.row_bytes = strips.row_bytes() + factors.demand().row_bytes;
            demand.row_bytes += Bytes(outer.map(|it| it.made_row_bytes()).sum());
            demand.strip_row_bytes = strips.inner.demand().row_bytes.above(strips.row_bytes());
        }
        demand
    }

    /// Calls `read` with each reading's index, for consecutive ranges of its rows.
    pub fn run<K: Kernels<P>>(
        &self,
        kernels: &mut K,
        (tile_rows, strip_rows): (u64, u64),
        mut read: impl FnMut(usize, &mut Evaluator<'_, P, K>, Range<u64>) -> Result<(), K::Error>,
    ) -> Result<(), K::Error> {
        let is_inner = |index: &usize| self.strips.as_ref().is_some_and(|it| it.is_inner[*index]);
        for rows in pieces(0..self.rows, tile_rows) {
            let mut factor = None;
            if let Some(strips) = &self.strips {
                let mut evaluator = Evaluator::new(&self.graph, kernels, tile_rows);
                let tiles = strips.sources.iter().map(|it| evaluator.tile(it, rows.clone()));
                let mut tiles = tiles.collect::<Result<Vec<_>, _>>()?;
                drop(evaluator);
                for strip in pieces(rows.clone(), strip_rows) {
                    let mut evaluator = Evaluator::new(&strips.inner, kernels, strip_rows);
                    for (source, tile) in strips.sources.iter().zip(&tiles) {
                        evaluator.give(source, rows.clone(), tile.clone());
                    }
                    for index in (0..self.readings).filter(is_inner) {
                        read(index, &mut evaluator, strip.clone())?;
                    }
                    let Some((node, source)) = &strips.factor else { continue };
                    let made = evaluator.tile(node, strip.clone())?;
                    let (to, length) = (strip.start - rows.start, strip.end - strip.start);
                    let run = Run { to, source: 0, from: 0, length };
                    kernels.copy(&mut tiles[*source], &made, &[run])?;
                }
                factor = strips.factor.as_ref().map(|it| (&it.0, tiles.swap_remove(it.1)));
            }
            let mut evaluator = Evaluator::new(&self.graph, kernels, tile_rows);
            if let Some((node, tile)) = factor {
                evaluator.give(node, rows.clone(), tile);
            }
            for index in (0..self.readings).filter(|index| !is_inner(index)) {
                read(index, &mut evaluator, rows.clone())?;
            }
        }
        Ok(())
    }
}

fn pieces(rows: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> {
    rows.clone().step_by(size as usize).map(move |start| start..rows.end.min(start + size))
}
