//! Lets batch norm's replay on the CPU start from the statistics of its first run.

use lowtide_budget::forward::Ran;
use lowtide_ops::calls;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyTuple};

use crate::backend::{Call, Torch};
use crate::bytes;
use crate::torch::bindings;

/// The bytes of the means, and then those of the inverse standard deviations.
pub struct Statistics(Vec<u8>);

impl Statistics {
    /// The op's results for these `args`. Its running statistics are left as they are.
    pub fn normalize<'py>(&self, args: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        let (py, torch) = (args.py(), bindings(args.py())?);
        let (batch, weight, bias) = (args.get_item(0)?, args.get_item(1)?, args.get_item(2)?);
        torch.helper(py, &torch.normalize, (batch, weight, bias, PyByteArray::new(py, &self.0)))
    }
}

/// Gives an op that `ran` the shorter replay, if it has one. No replay may need what it wrote.
pub fn keep_statistics(py: Python<'_>, mut ran: Ran<Torch>) -> PyResult<Ran<Torch>> {
    let (Some(Call::Run(run)), [_, mean, inverse]) = (&ran.call, &ran.fresh[..]) else {
        return Ok(ran);
    };
    let results = [mean.bytes, inverse.bytes];
    let cost = calls::normalizing_nanos(&run.operator.name, &run.template.shapes(), results);
    let Some(cost) = cost.filter(|_| mean.buffer.is_on_cpu()) else { return Ok(ran) };
    let torch = bindings(py)?;
    let mut statistics = Vec::with_capacity(2 * mean.bytes.0 as usize);
    for result in [mean, inverse] {
        bytes::reading(result.buffer.storage.bind(py), |it| statistics.extend_from_slice(it))?;
    }
    // Which of two NaNs a product keeps depends on the order of its factors.
    let is_finite = statistics.as_chunks().0.iter().all(|&it| f32::from_ne_bytes(it).is_finite());
    if is_finite && torch.helper(py, &torch.normalizes_exactly, ())?.is_truthy()? {
        ran.call = Some(Call::Normalize(run.clone(), Statistics(statistics)));
        ran.cost = ran.cost.min(cost);
    }
    Ok(ran)
}
