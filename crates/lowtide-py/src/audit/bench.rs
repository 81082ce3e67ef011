//! Runs an op again: as the reference, on dirty memory, or on the altered cases of a trial.

use lowtide_audit::kernel::{Call, Case, Lab, Outputs, Venue};
use lowtide_audit::{Array, Spec};
use pyo3::prelude::*;

use super::held::Held;
use super::parsed::{Live, Parsed};
use super::tools::{attempt, hidden, poisoned, reading, uncounted, use_tool};
use crate::torch::bindings;

/// One op's [`Lab`].
pub struct Bench<'a, 'py> {
    pub py: Python<'py>,
    pub parsed: &'a Parsed<'py>,
    /// The sizes of the blocks that the op is known to ask its device for.
    pub block_bytes: Vec<usize>,
}

pub fn to_arrays(py: Python<'_>, live: &Live<'_>) -> PyResult<Outputs> {
    hidden(py, || live.iter().map(|it| it.as_ref().map(Held::to_array).transpose()).collect())
}

impl<'py> Bench<'_, 'py> {
    /// Runs `call` on `operands`, which must be as `venue` needs them. `None` if the op refuses.
    pub fn run_on(
        &self,
        call: &Call,
        operands: &[Held<'py>],
        venue: Venue,
    ) -> PyResult<Option<Live<'py>>> {
        let (py, parsed) = (self.py, self.parsed);
        let kernel = parsed.op.operator.run.bind(py);
        let on_host = |call: Call| {
            let stand_in =
                call.rule.has_stand_in().then(|| use_tool(py, |it| &it.stand_in, (&call.rule.op,)));
            let function = stand_in.transpose()?.unwrap_or_else(|| kernel.clone());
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
        reading(py, || {
            self.wait_for(operands)?;
            parsed.defined_outputs(&result, operands)
        })
    }

    /// A copy to the host may still be on its way.
    pub fn wait_for(&self, operands: &[Held<'py>]) -> PyResult<()> {
        match device_of(operands) {
            Some(device) => use_tool(self.py, |it| &it.synchronize, (device,)).map(drop),
            None => Ok(()),
        }
    }

    /// Leaves NaNs in the blocks that the device's allocator will hand out next.
    fn dirty(&self, operands: &[Held<'py>]) -> PyResult<()> {
        let device = device_of(operands);
        if device.is_none() && lowtide_hooks::hook_cpu_allocator().is_ok() {
            return Ok(());
        }
        // Scratch buffers tend to be as large as an operand or a result.
        let sizes = operands.iter().map(|operand| operand.spec.packed().span_bytes());
        let sizes: Vec<_> = self.block_bytes.iter().copied().chain(sizes).collect();
        uncounted(|| use_tool(self.py, |it| &it.dirty, (device.unwrap_or("cpu"), sizes)).map(drop))
    }
}

/// The accelerator that some of these tensors are on.
pub fn device_of<'a>(tensors: &'a [Held<'_>]) -> Option<&'a str> {
    tensors.iter().find_map(|tensor| tensor.spec.device.as_deref())
}

impl Lab for Bench<'_, '_> {
    type Error = PyErr;

    fn run(&mut self, case: &Case, venue: Venue) -> PyResult<Option<Outputs>> {
        let py = self.py;
        py.check_signals()?;
        let place = |operand: &Array| {
            let spec = match venue {
                Venue::Reference => operand.spec().for_reference(),
                Venue::Host => Spec { device: None, ..operand.spec().clone() },
                Venue::Device | Venue::DirtyDevice => operand.spec().clone(),
            };
            Held::new(py, spec, operand.view())
        };
        let operands = hidden(py, || case.operands.iter().map(place).collect::<PyResult<Vec<_>>>());
        let Some(operands) = attempt(py, operands)? else { return Ok(None) };
        self.run_on(&case.call, &operands, venue)?.map(|live| to_arrays(py, &live)).transpose()
    }
}
