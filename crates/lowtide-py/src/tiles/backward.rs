//! Carries tiling through the autograd nodes of deferred ops.
//!
//! Backward runs with no mode, and a formula such as `gather`'s makes a wide gradient from narrow
//! tensors alone. So each such node gets two hooks. The first switches on a mode that defers wide
//! results. The second switches it off, and makes whatever is bound for any other node.

use std::cell::RefCell;
use std::sync::Arc;

use lowtide_budget::{Node, tiling};
use lowtide_ops::rows;
use lowtide_units::Bytes;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;

use super::deferred::{Deferred, Reader};
use super::{entry, pending};
use crate::autograd::AutogradGraph;
use crate::dispatch::Invocation;
use crate::handle::running_node;
use crate::shared::SharedSession;
use crate::torch::bindings;

/// What is known of the node of a deferred op.
#[derive(Clone, Copy)]
pub struct TiledNode {
    /// That of the op's deferred tensors.
    pub width: u64,
    /// It is a product that has narrowed tiles of a product, so its derivative widens.
    pub narrows: bool,
}

/// A node whose first hook has run.
#[derive(Clone)]
pub struct Running {
    pub shared: Arc<SharedSession>,
    pub node: TiledNode,
    sequence: u64,
}

thread_local!(static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) });

/// The tiled node that this thread is running. One that has raised is left behind in `RUNNING`.
pub fn running(py: Python<'_>) -> PyResult<Option<Running>> {
    let Some(running) = RUNNING.with_borrow(Clone::clone) else { return Ok(None) };
    Ok((running_node(py, bindings(py)?)? == Some(running.sequence)).then_some(running))
}

/// Both hooks of one node. Autograd puts the thread's modes back if the node raises.
#[pyclass(frozen, module = "lowtide._native")]
struct NodeHooks {
    running: Running,
    /// For each of its results, the name of the node that gets it, unless that is tiled too.
    readers: Vec<Option<String>>,
}

#[pymethods]
impl NodeHooks {
    fn before(&self, gradients: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = gradients.py();
        bindings(py)?.tiles.mode.call_method0(py, intern!(py, "__enter__"))?;
        RUNNING.set(Some(self.running.clone()));
        Ok(())
    }

    fn after(&self, results: &Bound<'_, PyTuple>, _gradients: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = results.py();
        RUNNING.set(None);
        bindings(py)?.tiles.mode.call_method0(py, intern!(py, "__exit__"))?;
        for (result, reader) in results.iter().zip(&self.readers) {
            let Some(deferred) = Deferred::of(&result)? else { continue };
            if reader.is_some() || deferred.node().is_none() {
                deferred.fill(py, Reader { name: reader.as_deref(), site: None })?;
            }
        }
        Ok(())
    }
}

/// The `__torch_dispatch__` of the mode.
#[pyfunction]
#[pyo3(signature = (func, types, args, kwargs=None))]
pub fn dispatch_in_node<'py>(
    func: &Bound<'py, PyAny>,
    types: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, call) = (func.py(), Invocation { func, args, kwargs });
    if types.len()? > 0 && bindings(py)?.has_subclass_handler(types)? {
        return Ok(py.NotImplemented().into_bound(py));
    }
    let running = running(py)?.filter(|it| !it.shared.is_reentered());
    match running.map(|it| entry::continue_chain(&it, &call)).transpose()?.flatten() {
        Some(result) => Ok(result),
        None => lowtide_hooks::as_dispatched(|_| func.call(args, kwargs)),
    }
}

/// The hooks of one backward.
#[derive(Default)]
pub struct Hooks(Vec<Py<PyAny>>);

impl Hooks {
    /// The oldest autograd node that has to be read, if any has.
    pub fn first_node(shared: &SharedSession) -> Option<u64> {
        shared.tiles.is_active().then(|| shared.tiles.nodes().into_keys().min()).flatten()
    }

    /// Hooks the tiled nodes of `graph`, whose wide gradients then count for nothing there.
    pub fn install(
        &mut self,
        py: Python<'_>,
        shared: &Arc<SharedSession>,
        graph: &mut AutogradGraph<'_>,
    ) -> PyResult<()> {
        let (known, middles) =
            (shared.tiles.nodes(), shared.with(py, |it| Ok(tiling::middles(it)))?);
        let middle_of = |node: &Node| {
            node.gradients
                .iter()
                .find(|it| middles.contains(&(it.rows, it.width)))
                .map(|it| it.width)
        };
        let mut tiled = FxHashMap::<usize, TiledNode>::default();
        for (index, node) in graph.nodes.iter().enumerate() {
            let is_wide = |it: &&TiledNode| node.gradients.iter().any(|own| own.width == it.width);
            let sent = || node.edges.iter().find_map(|edge| middle_of(&graph.nodes[edge.node]));
            let found = match known.get(&node.sequence) {
                _ if rows::rebases_view(&node.name) => known.values().find(is_wide).copied(),
                _ if !rows::may_tile_node(&node.name) => None,
                Some(&known) => Some(known),
                None => (middle_of(node).map(|width| TiledNode { width, narrows: false }))
                    .or_else(|| sent().map(|width| TiledNode { width, narrows: true })),
            };
            tiled.extend(found.map(|it| (index, it)));
        }
        let addresses: rustc_hash::FxHashSet<_> =
            tiled.keys().map(|&it| graph.objects[it].as_ptr()).collect();
        for (&index, &node) in &tiled {
            let object = &graph.objects[index];
            let mut readers = Vec::new();
            for edge in object.getattr(intern!(py, "next_functions"))?.try_iter()? {
                let next = edge?.get_item(0)?;
                let is_other = !next.is_none() && !addresses.contains(&next.as_ptr());
                readers.push(
                    is_other
                        .then(|| next.call_method0(intern!(py, "name"))?.extract())
                        .transpose()?,
                );
            }
            let running =
                Running { shared: shared.clone(), node, sequence: graph.nodes[index].sequence };
            let hooks = Bound::new(py, NodeHooks { running, readers })?;
            for (register, hook) in [("register_prehook", "before"), ("register_hook", "after")] {
                self.0.push(object.call_method1(register, (hooks.getattr(hook)?,))?.unbind());
            }
            graph.nodes[index].is_tiled = true;
            for gradient in
                graph.nodes[index].gradients.iter_mut().filter(|it| it.width == node.width)
            {
                gradient.bytes = Bytes::ZERO;
            }
        }
        Ok(())
    }

    /// An optimizer may step from a hook, where nobody sees it write.
    pub fn before_backward(py: Python<'_>, shared: &SharedSession) -> PyResult<()> {
        if shared.tiles.is_active() {
            shared.tiles.secure(py, shared, |leaf| leaf.is_trained)?;
            shared.tiles.keep_filled(py);
        }
        Ok(())
    }

    /// Backward has ended. If it `has_completed`, no loss waits any longer.
    pub fn remove(
        self,
        py: Python<'_>,
        shared: &SharedSession,
        has_completed: bool,
    ) -> PyResult<()> {
        self.0
            .iter()
            .try_for_each(|hook| hook.call_method0(py, intern!(py, "remove")).map(drop))?;
        if has_completed && shared.tiles.is_active() {
            pending::run_all(py, shared)
        } else {
            Ok(())
        }
    }
}
