//! The nodes that one sweep needs, and what follows from how they are joined.

use std::rc::Rc;
use std::sync::Arc;

use lowtide_units::Bytes;
use rustc_hash::FxHashMap;

use crate::node::{Body, Node, Parts};
use crate::sizing::Demand;

/// At most this many shared results are taken to be held at once.
const MOST_SHARED: usize = 6;

/// Some nodes, and all that they are made from.
pub struct Graph<P: Parts> {
    /// Each after its inputs.
    nodes: Vec<Arc<Node<P>>>,
    /// How often each is asked for in one tile.
    uses: FxHashMap<usize, u32>,
}

impl<P: Parts> Graph<P> {
    /// The graph of `roots`.
    pub fn of<'a>(roots: impl IntoIterator<Item = &'a Arc<Node<P>>>) -> Graph<P>
    where
        P: 'a,
    {
        let mut graph = Graph { nodes: Vec::new(), uses: FxHashMap::default() };
        roots.into_iter().for_each(|root| graph.add(root));
        graph
    }

    fn add(&mut self, node: &Arc<Node<P>>) {
        let uses = self.uses.entry(node.id()).or_default();
        *uses += 1;
        if *uses == 1 {
            node.inputs.iter().for_each(|input| self.add(input));
            self.nodes.push(node.clone());
        }
    }

    /// Each node, after its inputs.
    pub fn nodes(&self) -> &[Arc<Node<P>>] {
        &self.nodes
    }

    /// The tensors that it reads.
    pub fn stored(&self) -> impl Iterator<Item = &P::Stored> {
        self.nodes.iter().filter_map(|node| match &node.body {
            Body::Stored(stored) | Body::Constant(stored) => Some(stored),
            _ => None,
        })
    }

    /// The nodes that are made whole, with their caches.
    pub fn wholes(&self) -> impl Iterator<Item = (&Arc<Node<P>>, &P::Cache)> {
        self.nodes.iter().filter_map(|node| match &node.body {
            Body::Whole(_, cache) => Some((node, cache)),
            _ => None,
        })
    }

    pub(crate) fn uses(&self, node: &Node<P>) -> u32 {
        self.uses.get(&node.id()).copied().unwrap_or(0)
    }

    /// What a sweep asks of its tiles.
    pub(crate) fn demand(&self) -> Demand {
        let own = Node::made_row_bytes;
        let mut peaks = FxHashMap::<usize, u64>::default();
        let mut demand = Demand::default();
        for node in &self.nodes {
            let (mut held, mut peak) = (0, 0);
            for input in &node.inputs {
                peak = peak.max(held + peaks[&input.id()]);
                held = if matches!(node.body, Body::Pick(_)) { 0 } else { held + own(input) };
            }
            let widest = node.inputs.iter().chain([node]).map(|it| it.row_bytes()).max();
            peak = match node.body {
                // A kernel may take one temporary, as `logsumexp` does.
                Body::Op(_, grain) => {
                    demand.least_rows = demand.least_rows.max(grain.least);
                    demand.alignment = demand.alignment.max(grain.alignment);
                    let is_tiled = |it: &&Arc<Node<P>>| !matches!(it.body, Body::Constant(_));
                    let read = node.inputs.iter().filter(is_tiled).map(|it| it.row_bytes()).max();
                    peak.max(held + own(node).max(read.unwrap_or(0)))
                }
                Body::Pick(_) => peak + widest.unwrap_or(0),
                _ => 0,
            };
            peaks.insert(node.id(), peak);
            demand.rows = demand.rows.max(node.rows);
            demand.widest_row.raise_to(Bytes(own(node)));
            demand.row_bytes.raise_to(Bytes(peak));
        }
        let shared = self.nodes.iter().filter(|it| self.uses(it) > 1).map(|it| own(it));
        let mut shared: Vec<u64> = shared.collect();
        shared.sort_unstable();
        demand.row_bytes += Bytes(shared.iter().rev().take(MOST_SHARED).sum());
        demand
    }

    /// Whether the tiles of `root` may be written over `source` as they are made.
    pub fn may_overwrite(&self, root: &Node<P>, source: &Node<P>) -> bool {
        (root.rows, root.row_bytes()) == (source.rows, source.row_bytes())
            && self.reads_in_place(root, source)
    }

    /// Whether each row of `root` depends on no other row of `source` than the one in its place.
    pub(crate) fn reads_in_place(&self, root: &Node<P>, source: &Node<P>) -> bool {
        // For each node that depends on `source`, the row there that each of its own depends on.
        let mut origins = FxHashMap::<usize, Rc<[Option<u64>]>>::default();
        origins.insert(source.id(), (0..source.rows).map(Some).collect());
        for node in &self.nodes {
            let inputs: Vec<_> = node.inputs.iter().map(|it| origins.get(&it.id())).collect();
            let Some(&first) = inputs.iter().flatten().next() else { continue };
            let own = match &node.body {
                Body::Pick(map) => {
                    let mut own = vec![None; node.rows as usize];
                    for run in map.runs_in(0..node.rows) {
                        let Some(input) = inputs[run.source] else { continue };
                        let (to, from, length) =
                            (run.to as usize, run.from as usize, run.length as usize);
                        own[to..to + length].copy_from_slice(&input[from..from + length]);
                    }
                    own.into()
                }
                _ if inputs.iter().flatten().all(|it| Rc::ptr_eq(it, first)) => first.clone(),
                _ => {
                    let mut own = first.to_vec();
                    for input in inputs.iter().flatten() {
                        for (own, &other) in own.iter_mut().zip(input.iter()) {
                            if own.zip(other).is_some_and(|(own, other)| own != other) {
                                return false;
                            }
                            *own = own.or(other);
                        }
                    }
                    own.into()
                }
            };
            origins.insert(node.id(), own);
        }
        let is_in_place = |(row, origin): (u64, &Option<u64>)| origin.is_none_or(|it| it == row);
        origins.get(&root.id()).is_none_or(|own| (0..).zip(own.iter()).all(is_in_place))
    }
}
