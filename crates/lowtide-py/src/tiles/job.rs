//! What a sweep makes of the tiles of some nodes.

use std::ops::Range;
use std::sync::Arc;

use lowtide_tile::{Evaluator, Reading};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::kernels::{Tiler, new_empty};
use super::{Node, Schedule, TorchParts};
use crate::tensors::Kind;
use crate::torch::bindings;

/// Turns what was collected into the op's result.
pub type Finish =
    Box<dyn for<'py> Fn(Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> + Send + Sync>;

/// A contiguous tensor that is yet to be made.
#[derive(Clone)]
pub struct Output {
    pub kind: Arc<Kind>,
    pub sizes: Vec<i64>,
}

impl Output {
    pub fn bytes(&self) -> u64 {
        self.sizes.iter().product::<i64>() as u64 * self.kind.item_bytes
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Collect {
    /// The node's tiles, one after the other. A node with several results has several outputs.
    Rows,
    /// The sum of its rows, in float32 at least.
    Sum,
    /// Likewise the product of the first node's transpose and the second node.
    Product,
}

/// One op's share in a sweep.
pub struct Job {
    pub nodes: Vec<Arc<Node>>,
    pub collect: Collect,
    pub outputs: Vec<Output>,
    pub finish: Option<Finish>,
}

impl Job {
    /// Makes all of `node`.
    pub fn whole(node: &Arc<Node>) -> Job {
        let output =
            Output { kind: node.kind.clone(), sizes: vec![node.rows as i64, node.width as i64] };
        Job {
            nodes: vec![node.clone()],
            collect: Collect::Rows,
            outputs: vec![output],
            finish: None,
        }
    }

    pub fn rows(&self) -> u64 {
        self.nodes[0].rows
    }

    /// The most that its results take at once.
    pub fn bytes(&self) -> u64 {
        let sums = |it: &Output| match (self.collect, it.kind.item_bytes) {
            (Collect::Sum, item_bytes) => it.bytes() / item_bytes * 20,
            (Collect::Rows, _) | (_, 4..) => 0,
            (_, item_bytes) => it.bytes() / item_bytes * 4,
        };
        self.outputs.iter().map(|it| it.bytes() + sums(it)).sum()
    }

    fn allocate<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let allocate = |Output { kind, sizes }: &Output| match self.collect {
            Collect::Rows => new_empty(py, kind, sizes),
            _ => {
                let args = (kind.empty(py), &sizes[..], self.collect == Collect::Sum);
                bindings(py)?.tiles.new_total.bind(py).call1(args)
            }
        };
        self.outputs.iter().map(allocate).collect()
    }

    fn add_tile<'py>(
        &self,
        evaluator: &mut Evaluator<'_, TorchParts, Tiler<'py>>,
        rows: Range<u64>,
        outputs: &[Bound<'py, PyAny>],
    ) -> PyResult<()> {
        let (py, count) = (outputs[0].py(), rows.end - rows.start);
        let tile = evaluator.tile(&self.nodes[0], rows.clone())?;
        match self.collect {
            Collect::Rows => {
                for (index, output) in outputs.iter().enumerate() {
                    let tile =
                        tile.cast::<PyTuple>().map_or(Ok(tile.clone()), |it| it.get_item(index))?;
                    let output = output.call_method1(intern!(py, "view"), (self.rows(), -1))?;
                    let part =
                        output.call_method1(intern!(py, "narrow"), (0, rows.start, count))?;
                    let tile = tile.call_method1(intern!(py, "reshape"), (count, -1))?;
                    part.call_method1(intern!(py, "copy_"), (tile,))?;
                }
            }
            Collect::Sum => {
                bindings(py)?.tiles.add_rows.call1(py, (&outputs[0], tile))?;
            }
            Collect::Product => {
                let right = evaluator.tile(&self.nodes[1], rows)?;
                bindings(py)?.tiles.add_product.call1(py, (&outputs[0], tile, right))?;
            }
        }
        Ok(())
    }

    fn conclude<'py>(&self, mut outputs: Vec<Bound<'py, PyAny>>) -> PyResult<Bound<'py, PyAny>> {
        let py = outputs[0].py();
        let result = match (self.collect, outputs.len()) {
            (Collect::Rows, 1) => outputs.remove(0),
            (Collect::Rows, _) => PyTuple::new(py, outputs)?.into_any(),
            _ => outputs
                .remove(0)
                .call_method1(intern!(py, "type_as"), (self.outputs[0].kind.empty(py),))?,
        };
        match &self.finish {
            Some(finish) => finish(result),
            None => Ok(result),
        }
    }
}

pub fn schedule(jobs: &[Arc<Job>]) -> Schedule {
    let readings = jobs
        .iter()
        .map(|job| Reading { nodes: &job.nodes, multiplies: job.collect == Collect::Product });
    Schedule::of(&readings.collect::<Vec<_>>())
}

/// Runs `jobs`, which have the same rows, and returns the result of each. The first may write its
/// one output `over` a tensor.
pub fn run<'py>(
    tiler: &mut Tiler<'py>,
    py: Python<'py>,
    (jobs, schedule): (&[Arc<Job>], &Schedule),
    tile_and_strip: (u64, u64),
    mut over: Option<Bound<'py, PyAny>>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let allocate = |job: &Arc<Job>| over.take().map_or_else(|| job.allocate(py), |it| Ok(vec![it]));
    let outputs = jobs.iter().map(allocate).collect::<PyResult<Vec<_>>>()?;
    schedule.run(tiler, tile_and_strip, |index, evaluator, rows| {
        jobs[index].add_tile(evaluator, rows, &outputs[index])
    })?;
    jobs.iter().zip(outputs).map(|(job, outputs)| job.conclude(outputs)).collect()
}
