//! Runs an op again: as the reference, on dirty memory, or on the altered cases of a trial.

use lowtide_audit::kernel::{Bench, Call, Case, Context, Lab, Live, Outputs, Venue, to_arrays};
use lowtide_audit::{Array, Spec, View, device_of};
use pyo3::prelude::*;

use super::parsed::{Parsed, substitute};
use super::tensor::PyTensor;
use super::tools::{attempt, hidden, poisoned, reading, uncounted, use_tool};
use crate::torch::bindings;

/// The [`Bench`] of a call that has returned `result`.
pub struct TorchBench<'a, 'py> {
    pub parsed: &'a Parsed<'py>,
    pub result: &'a mut Bound<'py, PyAny>,
    pub context: &'a dyn Fn() -> PyResult<Context>,
    /// The sizes of the blocks that the op is known to ask its device for.
    pub block_bytes: Vec<usize>,
}

impl<'py> Bench for TorchBench<'_, 'py> {
    type Tensor = PyTensor<'py>;

    fn run_on(
        &self,
        call: &Call,
        operands: &[PyTensor<'py>],
        venue: Venue,
    ) -> PyResult<Option<Live<PyTensor<'py>>>> {
        let (py, parsed) = (self.result.py(), self.parsed);
        let kernel = parsed.op.operator.run.bind(py);
        let on_host = |call: Call| {
            let function = match () {
                _ if call.is_decomposed => {
                    use_tool(py, |it| &it.decomposition, (&parsed.op.operator.object,))?
                }
                _ if call.rule.has_stand_in() => use_tool(py, |it| &it.stand_in, (&call.rule.op,))?,
                _ => kernel.clone(),
            };
            hidden(py, || parsed.invoke(&function, &call, operands))
        };
        // Modes below the audit stay on, because the fault may lie in one of them.
        let on_device = || {
            let torch = bindings(py)?;
            let invoke = || parsed.invoke(kernel, call, operands);
            uncounted(|| torch.with_lazy_bits(py, || parsed.op.operator.as_dispatched(py, invoke)))
        };
        let result = match venue {
            Venue::Reference => on_host(call.for_reference()),
            Venue::Host => on_host(call.on_host()),
            Venue::Device => on_device(),
            Venue::DirtyDevice => self.dirty(operands).and_then(|()| poisoned(on_device)),
        };
        let Some(result) = attempt(py, result)? else { return Ok(None) };
        defined_outputs(parsed, &result, operands)
    }

    fn has_reduced_precision(&self, device: &str, convolves: bool) -> PyResult<bool> {
        use_tool(self.result.py(), |it| &it.has_reduced_precision, (device, convolves))?.is_truthy()
    }

    fn replace(&mut self, old: &PyTensor<'py>, spec: Spec, values: View<'_>) -> PyResult<()> {
        let py = self.result.py();
        // The new result is the step's own memory, so a budget counts it.
        let fresh = bindings(py)?.unseen(py, || PyTensor::new(py, spec, values))?;
        *self.result = substitute(self.result.clone(), &old.tensor, &fresh.tensor)?;
        Ok(())
    }

    fn context(&self) -> PyResult<Context> {
        (self.context)()
    }
}

impl TorchBench<'_, '_> {
    /// Leaves NaNs in the blocks that the device's allocator will hand out next.
    fn dirty(&self, operands: &[PyTensor<'_>]) -> PyResult<()> {
        let (py, device) = (self.result.py(), device_of(operands));
        if device.is_none() && lowtide_hooks::hook_cpu_allocator().is_ok() {
            return Ok(());
        }
        // Scratch buffers tend to be as large as an operand or a result.
        let sizes = operands.iter().map(|operand| operand.spec.packed().span_bytes());
        let sizes: Vec<_> = self.block_bytes.iter().copied().chain(sizes).collect();
        uncounted(|| use_tool(py, |it| &it.dirty, (device.unwrap_or("cpu"), sizes)).map(drop))
    }
}

/// The outputs of a run on `operands` that can be compared, once they have arrived.
pub fn defined_outputs<'py>(
    parsed: &Parsed<'py>,
    result: &Bound<'py, PyAny>,
    operands: &[PyTensor<'py>],
) -> PyResult<Option<Live<PyTensor<'py>>>> {
    reading(result.py(), || {
        // A copy to the host may still be on its way.
        if let Some(device) = device_of(operands) {
            use_tool(result.py(), |it| &it.synchronize, (device,))?;
        }
        Ok(parsed.outputs(result, operands)?.map(|outputs| parsed.call.defined(outputs)))
    })
}

impl Lab for TorchBench<'_, '_> {
    type Error = PyErr;

    fn run(&mut self, case: &Case, venue: Venue) -> PyResult<Option<Outputs>> {
        let py = self.result.py();
        py.check_signals()?;
        let place = |operand: &Array| {
            let spec = match venue {
                Venue::Reference => operand.spec().for_reference(),
                Venue::Host => Spec { device: None, ..operand.spec().row_major() },
                Venue::Device | Venue::DirtyDevice => operand.spec().clone(),
            };
            PyTensor::new(py, spec, operand.view())
        };
        let operands = hidden(py, || case.operands.iter().map(place).collect::<PyResult<Vec<_>>>());
        let Some(operands) = attempt(py, operands)? else { return Ok(None) };
        self.run_on(&case.call, &operands, venue)?.as_ref().map(to_arrays).transpose()
    }
}
