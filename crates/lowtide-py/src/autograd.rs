//! Reads the autograd graph, so that a budget can tell what backward will allocate.

use std::cell::RefCell;
use std::collections::BinaryHeap;

use lowtide_budget::{Edge, Node};
use lowtide_ops::Gradient;
use lowtide_units::Digest;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxHashMap;

use crate::tensors::attribute_of;

/// Reading a node gives it a Python object for life, and PyTorch frees a chain of such nodes by
/// recursion, which a small stack cannot hold. So the chain is broken at every so many nodes.
const LONGEST_RUN: u32 = 64;

thread_local! {
    /// While some [`Successors`] is being dropped, those that its own drop has set off.
    static TO_FREE: RefCell<Option<Vec<Py<PyAny>>>> = const { RefCell::new(None) };
}

/// Kept in a node's metadata, which goes after the node's own edges. So it is the last owner of
/// the nodes that come next, and frees them in a loop.
#[pyclass(module = "lowtide._native")]
struct Successors(Vec<Py<PyAny>>);

impl Drop for Successors {
    fn drop(&mut self) {
        // A thread that is ending has no queue left, and the nodes go the usual way.
        let is_outermost = TO_FREE.try_with(|queue| {
            let mut queue = queue.borrow_mut();
            let is_outermost = queue.is_none();
            queue.get_or_insert_default().append(&mut self.0);
            is_outermost
        });
        if is_outermost == Ok(true) {
            while let Some(node) = TO_FREE.with_borrow_mut(|queue| queue.as_mut()?.pop()) {
                drop(node);
            }
            TO_FREE.set(None);
        }
    }
}

/// The nodes that can be reached from some roots.
#[derive(Default)]
pub struct AutogradGraph<'py> {
    pub nodes: Vec<Node>,
    /// The Python object of each.
    pub objects: Vec<Bound<'py, PyAny>>,
    /// The tensors that will be given gradients.
    pub leaves: Vec<Bound<'py, PyAny>>,
}

#[derive(Default)]
struct Walk<'py> {
    nodes: Vec<Node>,
    /// Each with its depth. They stay alive to the end, so that their addresses identify them.
    objects: Vec<(Bound<'py, PyAny>, u32)>,
    numbers: FxHashMap<usize, usize>,
    /// Newest first, so that a node's depth is final when its turn comes.
    unread: BinaryHeap<(u64, usize)>,
}

impl<'py> Walk<'py> {
    fn reach(&mut self, object: Bound<'py, PyAny>, depth: u32) -> PyResult<usize> {
        if let Some(&index) = self.numbers.get(&(object.as_ptr() as usize)) {
            self.objects[index].1 = self.objects[index].1.max(depth);
            return Ok(index);
        }
        let (py, index) = (object.py(), self.nodes.len());
        let mut node = Node {
            sequence: object.call_method0(intern!(py, "_sequence_nr"))?.extract()?,
            name: object.call_method0(intern!(py, "name"))?.extract()?,
            ..Node::default()
        };
        for metadata in object.getattr(intern!(py, "_input_metadata"))?.try_iter()? {
            // Nested tensors and undefined results have no plain shape.
            node.gradients.push(gradient(&metadata?).unwrap_or_default());
        }
        self.unread.push((node.sequence, index));
        self.nodes.push(node);
        self.numbers.insert(object.as_ptr() as usize, index);
        self.objects.push((object, depth));
        Ok(index)
    }

    /// Depth rises along every edge, so each long path has edges from one run to a later one.
    fn break_chains(&self) -> PyResult<()> {
        for (node, (object, depth)) in self.nodes.iter().zip(&self.objects) {
            // A leaf ends its chain anyway.
            let inner = node.edges.iter().filter(|edge| !self.nodes[edge.node].edges.is_empty());
            let beyond = inner
                .map(|edge| &self.objects[edge.node])
                .filter(|(_, deeper)| deeper / LONGEST_RUN != depth / LONGEST_RUN);
            let successors: Vec<_> = beyond.map(|(next, _)| next.clone().unbind()).collect();
            if !successors.is_empty() {
                let metadata = object.getattr(intern!(object.py(), "metadata"))?;
                metadata.set_item(intern!(object.py(), "lowtide"), Successors(successors))?;
            }
        }
        Ok(())
    }
}

/// `accumulates` is false for `autograd.grad`, which keeps every gradient that it was asked for.
/// The edges of a node that is older than `first` are left out.
pub fn read_graph<'py>(
    roots: Vec<Bound<'py, PyAny>>,
    accumulates: bool,
    first: u64,
) -> PyResult<AutogradGraph<'py>> {
    let (mut walk, mut leaves) = (Walk::default(), Vec::new());
    for root in roots {
        walk.reach(root, 0)?;
    }
    while let Some((_, index)) = walk.unread.pop().filter(|it| it.0 >= first) {
        let (object, depth) = walk.objects[index].clone();
        let py = object.py();
        for edge in object.getattr(intern!(py, "next_functions"))?.cast::<PyTuple>()? {
            let (next, slot): (Bound<'py, PyAny>, usize) = edge.extract()?;
            if !next.is_none() {
                let node = walk.reach(next, depth + 1)?;
                walk.nodes[index].edges.push(Edge { node, slot });
            }
        }
        let node = &mut walk.nodes[index];
        if node.name.ends_with("AccumulateGrad") {
            let leaf = object.getattr(intern!(py, "variable"))?;
            node.keeps_gradient =
                !accumulates || attribute_of(&leaf, intern!(py, "grad"))?.is_none();
            leaves.push(leaf);
        }
    }
    walk.break_chains()?;
    let objects = walk.objects.into_iter().map(|it| it.0).collect();
    Ok(AutogradGraph { nodes: walk.nodes, objects, leaves })
}

fn gradient(metadata: &Bound<'_, PyAny>) -> PyResult<Gradient> {
    let py = metadata.py();
    let sizes: Vec<u64> = metadata.getattr(intern!(py, "shape"))?.extract()?;
    let dtype = metadata.getattr(intern!(py, "dtype"))?;
    let item_bytes: u64 = dtype.getattr(intern!(py, "itemsize"))?.extract()?;
    Ok(Gradient::new(&sizes, item_bytes, Digest::of((&sizes, dtype.as_ptr() as usize))))
}
