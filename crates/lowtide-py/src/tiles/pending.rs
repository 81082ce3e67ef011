//! Narrow results that wait, so that one sweep can make several.
//!
//! A tiled product is made again in each sweep. So a loss waits for its backward, and the gradients
//! of one node wait for each other. Reading any of them makes them all.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::deferred::{Contents, Deferred};
use super::job::Job;
use super::leaves::Pins;
use super::sweep::Sweep;
use crate::shared::SharedSession;
use crate::tensors::storage_of;
use crate::torch::bindings;

/// How such a result is made.
pub enum Pending {
    Job {
        job: Arc<Job>,
        _pins: Pins,
    },
    /// An op on scalars, among which are results that began to wait earlier.
    Op {
        function: Py<PyAny>,
        args: Py<PyTuple>,
        kwargs: Option<Py<PyDict>>,
    },
}

pub fn run_all(py: Python<'_>, shared: &SharedSession) -> PyResult<()> {
    let pending = |deferred: Arc<Deferred>| match deferred.contents()? {
        Contents::Pending(pending) => Some((deferred, pending)),
        Contents::Rows(..) => None,
    };
    let all: Vec<_> = shared.tiles.deferred().into_iter().filter_map(pending).collect();
    let mut jobs: Vec<(&Arc<Deferred>, &Arc<Job>)> = (all.iter())
        .filter_map(|(it, pending)| match &**pending {
            Pending::Job { job, .. } => Some((it, job)),
            Pending::Op { .. } => None,
        })
        .collect();
    while let Some(&(first, job)) = jobs.first() {
        let is_alike = |(it, other): &mut (&Arc<Deferred>, &Arc<Job>)| {
            (other.rows(), it.stream, it.kind.device.tag)
                == (job.rows(), first.stream, first.kind.device.tag)
        };
        let (owners, together): (Vec<_>, Vec<_>) =
            jobs.extract_if(.., is_alike).map(|(it, job)| (it, job.clone())).unzip();
        let results = Sweep::new(first.place(None), &together, false).run(py)?;
        owners.iter().zip(results).try_for_each(|(it, result)| it.settle(&storage_of(&result)?))?;
    }
    for (deferred, pending) in &all {
        let Pending::Op { function, args, kwargs } = &**pending else { continue };
        let call = || function.bind(py).call(args, kwargs.as_ref().map(|it| it.bind(py)));
        let result =
            deferred.kind.device.on_stream(py, deferred.stream, || bindings(py)?.bare(py, call))?;
        deferred.settle(&storage_of(&result)?)?;
    }
    Ok(())
}
