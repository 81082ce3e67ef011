//! Has ops read copies on the device in place of tensors that are away.
//!
//! The tensors themselves keep pointing at their tier. So a write that lowtide does not see is never
//! lost with a copy, and a copy is never written back.

use lowtide_budget::forward::Access;
use lowtide_budget::{Session, offloading};
use lowtide_ops::OpClass;
use lowtide_units::Bytes;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::storages::block_of;
use crate::arguments::Arguments;
use crate::backend::Torch;
use crate::dispatch::Invocation;
use crate::errors::SessionResult;
use crate::operators::Operator;
use crate::tensors::is_tensor;
use crate::torch::bindings;

fn has_copies(session: &mut Session<Torch>) -> bool {
    lowtide_hooks::in_tiers().total() > Bytes::ZERO && session.backend().mover.is_some()
}

/// The arguments to run an op with, if any is to be replaced by a copy.
pub fn with_copies<'py>(
    session: &mut Session<Torch>,
    operator: &Operator,
    call: &Invocation<'_, 'py>,
) -> SessionResult<Option<Bound<'py, PyTuple>>> {
    let (py, rule) = (call.func.py(), &operator.rule);
    if rule.class == OpClass::View || !has_copies(session) {
        return Ok(None);
    }
    let is_in_iteration = session.is_recording() || session.in_backward();
    if is_in_iteration && rule.writes.contains(&true) {
        let kinds = &mut session.backend().kinds;
        let arguments = Arguments::new(kinds, operator, call.args, call.kwargs, false)?;
        for written in arguments.operands.iter().filter(|it| it.access != Access::Read) {
            before_write(session, written.tensor.storage.bind(py))?;
        }
    }
    // These read each byte many times. For the others a copy gains only what prefetching hides.
    let reads_often = !matches!(rule.class, OpClass::Pointwise | OpClass::Lookup | OpClass::Other);
    let is_worthwhile = reads_often || (is_in_iteration && rule.class != OpClass::Lookup);
    // Any other op might return its argument, or write to it unannounced.
    let is_plain = (operator.is_aten || rule.class == OpClass::Fp8Matmul) && rule.returns_fresh;
    if !(is_worthwhile && is_plain) || rule.writes.contains(&true) {
        return Ok(None);
    }
    let mut replaced: Option<Vec<_>> = None;
    for (index, argument) in call.args.iter().enumerate() {
        let earlier = call.args.iter().take(index).position(|it| it.is(&argument));
        let copy = match earlier {
            Some(same) => replaced.as_ref().map(|it: &Vec<Bound<'py, PyAny>>| it[same].clone()),
            None if is_tensor(bindings(py)?, &argument)? => on_copy(session, &argument)?,
            None => None,
        };
        if let Some(copy) = copy {
            replaced.get_or_insert_with(|| call.args.iter().collect())[index] = copy;
        }
    }
    Ok(replaced.map(|it| PyTuple::new(py, it)).transpose()?)
}

/// A saved tensor for its built-in derivative formula, if it is away.
pub fn for_formula<'py>(
    session: &mut Session<Torch>,
    tensor: &Bound<'py, PyAny>,
    is_asked_by_formula: impl FnOnce() -> PyResult<bool>,
) -> SessionResult<Option<Bound<'py, PyAny>>> {
    let may_copy = has_copies(session) && session.in_plain_backward() && is_asked_by_formula()?;
    if may_copy { on_copy(session, tensor) } else { Ok(None) }
}

/// `tensor`, over a copy of its storage.
fn on_copy<'py>(
    session: &mut Session<Torch>,
    tensor: &Bound<'py, PyAny>,
) -> SessionResult<Option<Bound<'py, PyAny>>> {
    let (py, is_checked) = (tensor.py(), session.is_recording() || session.in_backward());
    let Torch { kinds, mover: Some(mover), .. } = session.backend() else { return Ok(None) };
    let Some(parts) = kinds.take_apart(tensor)? else { return Ok(None) };
    let is_ours =
        parts.layout.kind.device.tag == mover.device.tag && block_of(&parts.storage).is_some();
    // One of many stacked experts, say, is not worth a copy of them all.
    let is_most = |bytes: Bytes| parts.layout.shape.extent() * 4 >= bytes.0;
    let away = is_ours.then(|| mover.locate(&parts.storage)).flatten();
    let Some(away) = away.filter(|it| is_most(it.bytes)) else { return Ok(None) };
    offloading::fetch(session, away)?;
    let copy = session.backend().mover.as_mut().map(|it| it.copy_of(py, away.block, is_checked));
    let copy = copy.transpose();
    offloading::release(session, away)?;
    let rebuild = |copy| bindings(py)?.unseen(py, || parts.layout.rebuild_like(&copy, tensor));
    Ok(copy?.flatten().map(rebuild).transpose()?)
}

/// `storage` is about to be written, or its address has been taken.
pub fn before_write(session: &mut Session<Torch>, storage: &Bound<'_, PyAny>) -> SessionResult<()> {
    let Some(mover) = session.backend().mover.as_mut() else { return Ok(()) };
    let Some(away) = block_of(storage).and_then(|_| mover.locate(storage)) else { return Ok(()) };
    mover.forget_checksum(storage.py(), away.block)?;
    offloading::before_write(session, away)
}

/// Its size, if it is away.
pub fn offloaded_bytes(storage: &Bound<'_, PyAny>) -> Bytes {
    block_of(storage).map_or(Bytes::ZERO, |(_, block)| block.bytes)
}

/// The factor of a product that a sweep makes, in the device's memory if that has room.
pub fn copy_for_tiles(storage: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    let (py, torch, bytes) = (storage.py(), bindings(storage.py())?, offloaded_bytes(&storage));
    if bytes == Bytes::ZERO || storage.getattr("device")?.getattr("type")?.ne("cuda")? {
        return Ok(storage);
    }
    let copy = torch.helper(py, &torch.offload.allocate, (bytes.0, storage.getattr("device")?))?;
    if copy.is_none() {
        return Ok(storage);
    }
    torch.helper(py, &torch.offload.copy, (&copy, storage)).map(|_| copy)
}
