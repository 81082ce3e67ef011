//! Reads the autograd graph, so that the tape can tell what backward will allocate.

use std::hash::{Hash, Hasher};

use lowtide_tape::{Edge, Gradient, Node};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::{FxHashMap, FxHasher};

/// The nodes that can be reached from some roots.
pub struct AutogradGraph<'py> {
    pub nodes: Vec<Node>,
    /// The tensors that will be given gradients.
    pub leaves: Vec<Bound<'py, PyAny>>,
}

/// `accumulates` is false for `autograd.grad`, which keeps every gradient that it was asked for.
pub fn read_graph<'py>(
    roots: Vec<Bound<'py, PyAny>>,
    accumulates: bool,
) -> PyResult<AutogradGraph<'py>> {
    let mut graph = AutogradGraph { nodes: Vec::new(), leaves: Vec::new() };
    // The objects stay alive to the end, so that their addresses identify them.
    let (mut objects, mut numbers) = (Vec::new(), FxHashMap::default());
    let mut number = |objects: &mut Vec<Bound<'py, PyAny>>, object: Bound<'py, PyAny>| {
        *numbers.entry(object.as_ptr() as usize).or_insert_with(|| {
            objects.push(object);
            objects.len() - 1
        })
    };
    for root in roots {
        number(&mut objects, root);
    }
    while let Some(object) = objects.get(graph.nodes.len()).cloned() {
        let py = object.py();
        let mut node = Node {
            sequence: object.call_method0(intern!(py, "_sequence_nr"))?.extract()?,
            name: object.call_method0(intern!(py, "name"))?.extract()?,
            ..Node::default()
        };
        for metadata in object.getattr(intern!(py, "_input_metadata"))?.try_iter()? {
            // Nested tensors and undefined results have no plain shape.
            node.gradients.push(gradient(&metadata?).unwrap_or_default());
        }
        for edge in object.getattr(intern!(py, "next_functions"))?.cast::<PyTuple>()? {
            let (next, slot): (Bound<'py, PyAny>, usize) = edge.extract()?;
            if !next.is_none() {
                node.edges.push(Edge { node: number(&mut objects, next), slot });
            }
        }
        if node.name.ends_with("AccumulateGrad") {
            let leaf = object.getattr(intern!(py, "variable"))?;
            node.keeps_gradient = !accumulates || leaf.getattr(intern!(py, "grad"))?.is_none();
            graph.leaves.push(leaf);
        }
        graph.nodes.push(node);
    }
    Ok(graph)
}

fn gradient(metadata: &Bound<'_, PyAny>) -> PyResult<Gradient> {
    let py = metadata.py();
    let sizes: Vec<u64> = metadata.getattr(intern!(py, "shape"))?.extract()?;
    let dtype = metadata.getattr(intern!(py, "dtype"))?;
    let item_bytes: u64 = dtype.getattr(intern!(py, "itemsize"))?.extract()?;
    let mut shape = FxHasher::default();
    (&sizes, dtype.as_ptr() as usize).hash(&mut shape);
    Ok(Gradient {
        bytes: sizes.into_iter().fold(item_bytes, u64::saturating_mul),
        shape: shape.finish(),
    })
}
