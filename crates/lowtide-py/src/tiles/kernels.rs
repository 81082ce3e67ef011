//! Runs PyTorch's ops on tiles. All of it is called [bare](Bindings::bare).

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use lowtide_ops::TensorShape;
use lowtide_tile::{Body, Kernels, Run, smallest_tile};
use lowtide_units::Nanos;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::leaves::{Leaf, Stored};
use super::{Graph, Node, TorchParts};
use crate::backend_state::BackendState;
use crate::dispatch::Invocation;
use crate::tensors::{Kind, Layout};
use crate::torch::{Bindings, bindings};

/// One argument of an op on tiles.
pub enum Arg {
    /// The next input.
    Tile,
    /// The same as a vector, if its rows have one element.
    Vector,
    /// A copy of it, which the op writes to.
    Copy,
    /// The same, contiguous, and so many elements past an aligned address.
    Skewed(u64),
    /// The sizes of a tile of this width.
    Sizes(u64),
    /// A tile of this width whose elements are not read.
    Blank(Arc<Kind>, u64),
    Value(Py<PyAny>),
}

/// A row-wise op.
pub struct Op {
    pub function: Py<PyAny>,
    /// The overload that `function` runs, if it is one. An audit checks it then.
    pub operator: Option<Py<PyAny>>,
    pub args: Vec<Arg>,
    pub kwargs: Option<Py<PyDict>>,
    /// Present unless it only moves elements.
    pub state: Option<BackendState>,
    /// What it would take on all the rows.
    pub cost: Nanos,
    pub nature: Nature,
    pub has_run: AtomicBool,
    /// Present once a product has been [pinned](pin): when that was, and the rows of its blocks.
    pub pinned: OnceLock<(u64, u64)>,
}

/// Counts the products that have been pinned. A replay ignores those after its first run.
static PINS: AtomicU64 = AtomicU64::new(0);

/// A product rounds differently on tiles of another size. Once some of its elements have been
/// returned they may be compared with it, so from now on it is made in blocks that never change.
/// Returns whether each row of `node` then has the same bits in every sweep.
pub fn pin(node: &Arc<Node>) -> bool {
    let graph = Graph::of([node]);
    let ops = || graph.nodes().iter().filter_map(|it| Some((it, op_of(it)?)));
    let is_steady = ops().all(|(_, op)| op.nature != Nature::Unsteady);
    for (node, op) in ops().filter(|(node, _)| is_steady && node.multiplies()) {
        op.pinned
            .get_or_init(|| (PINS.fetch_add(1, Relaxed), 1 << smallest_tile(node.rows).ilog2()));
    }
    is_steady
}

/// See [`Tiler::pins`].
pub fn pins() -> u64 {
    PINS.load(Relaxed)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nature {
    Product,
    Zeros,
    /// A row's bits depend on its place in a tile.
    Unsteady,
    Other,
}

impl Op {
    pub fn new(function: Py<PyAny>, args: Vec<Arg>) -> Op {
        let (operator, kwargs, state, cost, has_run, pinned) = Default::default();
        Op { function, operator, args, kwargs, state, cost, nature: Nature::Other, has_run, pinned }
    }

    pub fn run<'py>(
        &self,
        py: Python<'py>,
        rows: u64,
        inputs: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (torch, mut inputs) = (bindings(py)?, inputs.into_iter());
        let mut next = || inputs.next().expect("a node has an input for each tile");
        let argument = |arg: &Arg| match arg {
            Arg::Tile => Ok(next()),
            Arg::Vector => next().call_method1(intern!(py, "select"), (1, 0)),
            Arg::Copy => next().call_method0(intern!(py, "clone")),
            Arg::Skewed(skew) => torch.tiles.skew.bind(py).call1((next(), skew)),
            Arg::Sizes(width) => [rows, *width].into_bound_py_any(py),
            Arg::Blank(kind, width) => {
                new_empty(py, kind, &[1, 1])?.call_method1(intern!(py, "expand"), (rows, width))
            }
            Arg::Value(value) => Ok(value.bind(py).clone()),
        };
        let args = PyTuple::new(py, self.args.iter().map(argument).collect::<PyResult<Vec<_>>>()?)?;
        let kwargs = self.kwargs.as_ref().map(|it| it.bind(py));
        let plainly = || self.function.bind(py).call(&args, kwargs);
        let call = || match self.operator.as_ref().filter(|_| rows > 0) {
            Some(it) => {
                crate::audit::replay(Invocation { func: it.bind(py), args: &args, kwargs }, plainly)
            }
            None => plainly(),
        };
        self.has_run.fetch_or(rows > 0, Relaxed);
        match &self.state {
            Some(state) => state.reinstate(py, |_| call()),
            None => call(),
        }
    }
}

pub fn op_of(node: &Node) -> Option<&Op> {
    match &node.body {
        Body::Op(op, _) | Body::Whole(op, _) => Some(op),
        _ => None,
    }
}

pub fn new_empty<'py>(py: Python<'py>, kind: &Kind, sizes: &[i64]) -> PyResult<Bound<'py, PyAny>> {
    kind.empty(py).call_method1(intern!(py, "new_empty"), (sizes,))
}

/// The layout of all of a node's rows.
pub fn matrix_of(node: &Node) -> Layout {
    let (sizes, strides) =
        (smallvec![node.rows as i64, node.width as i64], smallvec![node.width as i64, 1]);
    let shape = TensorShape { sizes, strides, item_bytes: node.item_bytes };
    Layout { kind: node.kind.clone(), shape, offset: 0 }
}

/// What one sweep reads.
pub struct Tiler<'py> {
    /// How many products had been pinned when it first ran.
    pub pins: u64,
    py: Python<'py>,
    torch: &'static Bindings,
    storages: FxHashMap<*const Leaf, Bound<'py, PyAny>>,
    wholes: FxHashMap<*const Node, Bound<'py, PyAny>>,
}

impl<'py> Tiler<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Tiler<'py>> {
        let (storages, wholes) = Default::default();
        Ok(Tiler { pins: pins(), py, torch: bindings(py)?, storages, wholes })
    }

    /// Has it read `storage` in place of the one that `leaf` knows.
    pub fn substitute(&mut self, leaf: &Arc<Leaf>, storage: Bound<'py, PyAny>) {
        self.storages.insert(Arc::as_ptr(leaf), storage);
    }

    /// Runs the op of a node that is made whole.
    pub fn make_whole(&mut self, node: &Node) -> PyResult<Bound<'py, PyAny>> {
        // Copies of factors that are offloaded are not kept for the tiles.
        let before = self.storages.clone();
        let constant = |input: &Arc<Node>| match &input.body {
            Body::Constant(stored) => self.stored(stored, None),
            _ => unreachable!("a whole node is made from constants"),
        };
        let inputs = node.inputs.iter().map(constant).collect::<PyResult<_>>()?;
        let whole = op_of(node).expect("a whole node has an op").run(self.py, node.rows, inputs);
        self.storages = before;
        whole
    }

    /// `storage` holds all of `node`.
    pub fn set_whole(&mut self, node: &Node, storage: &Bound<'py, PyAny>) -> PyResult<()> {
        self.wholes.insert(node, matrix_of(node).rebuild(storage)?);
        Ok(())
    }
}

impl<'py> Kernels<TorchParts> for Tiler<'py> {
    type Tile = Bound<'py, PyAny>;
    type Error = PyErr;

    fn stored(&mut self, stored: &Stored, rows: Option<Range<u64>>) -> PyResult<Self::Tile> {
        let key = Arc::as_ptr(&stored.leaf);
        if !self.storages.contains_key(&key) {
            self.storages.insert(key, stored.leaf.storage(self.py)?);
        }
        if rows.is_none() && lowtide_hooks::in_tiers().host.0 > 0 {
            self.storages.insert(key, crate::offload::copy_for_tiles(self.storages[&key].clone())?);
        }
        let mut layout = stored.layout.clone();
        if let Some(rows) = rows {
            layout.offset += rows.start * layout.shape.strides[0] as u64;
            layout.shape.sizes[0] = (rows.end - rows.start) as i64;
        }
        layout.rebuild(&self.storages[&key])
    }

    fn whole(&mut self, node: &Node) -> PyResult<Self::Tile> {
        Ok(self.wholes[&std::ptr::from_ref(node)].clone())
    }

    fn run(&mut self, op: &Op, rows: u64, inputs: Vec<Self::Tile>) -> PyResult<Self::Tile> {
        op.run(self.py, rows, inputs)
    }

    fn block_rows(&self, op: &Op) -> Option<u64> {
        op.pinned.get().filter(|(when, _)| *when < self.pins).map(|&(_, rows)| rows)
    }

    fn narrow(&mut self, tile: &Self::Tile, rows: Range<u64>) -> PyResult<Self::Tile> {
        // An op with several results gives a tuple.
        if let Ok(results) = tile.cast::<PyTuple>() {
            let results = results.iter().map(|it| match it.len() {
                Ok(_) => self.narrow(&it, rows.clone()),
                Err(_) => Ok(it),
            });
            return Ok(PyTuple::new(tile.py(), results.collect::<PyResult<Vec<_>>>()?)?.into_any());
        }
        tile.call_method1(intern!(self.py, "narrow"), (0, rows.start, rows.end - rows.start))
    }

    fn allocate(&mut self, node: &Node, rows: u64, is_zero: bool) -> PyResult<Self::Tile> {
        let tile = new_empty(self.py, &node.kind, &[rows as i64, node.width as i64])?;
        if is_zero { tile.call_method0(intern!(self.py, "zero_")) } else { Ok(tile) }
    }

    fn copy(&mut self, to: &mut Self::Tile, from: &Self::Tile, runs: &[Run]) -> PyResult<()> {
        const MOST_COPIES: usize = 4;
        if runs.len() > MOST_COPIES {
            let rows = |first: fn(&Run) -> u64| -> Vec<u64> {
                runs.iter().flat_map(|run| first(run)..first(run) + run.length).collect()
            };
            let args = (&*to, rows(|run| run.to), from, rows(|run| run.from));
            return self.torch.tiles.copy_rows.call1(self.py, args).map(drop);
        }
        for &Run { to: target, from: source, length, .. } in runs {
            let rows = self.narrow(from, source..source + length)?;
            self.narrow(to, target..target + length)?
                .call_method1(intern!(self.py, "copy_"), (rows,))?;
        }
        Ok(())
    }
}
