//! Takes each op that begins a chain, or that is given a deferred tensor.

use std::sync::Arc;

use lowtide_budget::tiling::{self, Candidate, Seed, Way};
use lowtide_ops::TensorShape;
use lowtide_ops::rows::{self, Along, RowOp};
use lowtide_tile::{FEWEST_ELEMENTS, FEWEST_ROWS, NARROWEST};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::backward::{self, Running};
use super::deferred::{Deferred, Reader};
use super::extensions;
use super::lift::Lift;
use crate::dispatch::Invocation;
use crate::header::Header;
use crate::operators::Operator;
use crate::recorder::Recorder;
use crate::shared::SharedSession;
use crate::tensors::{each_tensor, is_parameter, is_tensor, requires_grad, storage_of};
use crate::torch::{Bindings, bindings};

/// What has become of an op that was given a deferred tensor.
pub enum Outcome<'py> {
    Done(Bound<'py, PyAny>),
    /// It has to run as usual, with these positional arguments.
    Plain(Bound<'py, PyTuple>),
}

/// Whether the `types` of an op's arguments have the deferred tensors' class.
pub fn has_deferred(torch: &Bindings, types: &Bound<'_, PyAny>) -> bool {
    types
        .cast::<PyTuple>()
        .is_ok_and(|all| all.iter_borrowed().any(|it| it.is(&torch.tiles.deferred_type)))
}

fn deferred_in(call: &Invocation<'_, '_>) -> PyResult<Vec<Arc<Deferred>>> {
    let (torch, mut found) = (bindings(call.func.py())?, Vec::new());
    let mut note = |tensor: &Bound<'_, PyAny>| Deferred::of(tensor).map(|it| found.extend(it));
    each_tensor(torch, call.args, &mut note)?;
    call.kwargs.iter().try_for_each(|it| each_tensor(torch, &it.values(), &mut note))?;
    Ok(found)
}

/// Tiles the op if it can. Otherwise none of the arguments that it returns is deferred.
pub fn meet_deferred<'py>(
    recorder: Option<&Recorder>,
    call: &Invocation<'_, 'py>,
) -> PyResult<Outcome<'py>> {
    let (py, all) = (call.func.py(), deferred_in(call)?);
    let Some(shared) = all.first().map(|it| &it.shared) else {
        return Ok(Outcome::Plain(call.args.clone()));
    };
    let recorder = recorder.filter(|it| Arc::ptr_eq(&it.session, shared));
    let operator = shared.with(py, |session| Ok(session.backend().operators.get(call.func)?))?;
    let lift = Lift::new(shared, &operator, call, recorder.is_some())?;
    let is_at_home = |it: &Arc<Deferred>| {
        Arc::ptr_eq(&it.shared, shared) && it.kind.device.current_stream(py).ok() == Some(it.stream)
    };
    if (operator.rows == Some(RowOp::View) || all.iter().all(is_at_home))
        && let Some(result) = lift.run(&all, None)?
    {
        return Ok(Outcome::Done(result));
    }

    let (site, name) = (lift.site, operator.name.as_str());
    let only_reads = operator.is_aten
        && !rows::reads_storage(name)
        && operator.rule.class != lowtide_ops::OpClass::View
        && !operator.rule.writes.contains(&true)
        && backward::running(py)?.is_none();
    // A recorded op would keep a whole product that it was lent, unless its result is small.
    let may_lend = match operator.rows {
        Some(RowOp::Along(_, Along::Sum | Along::Mean)) => true,
        Some(_) => false,
        None => !lift.needs_grad()?,
    };
    let mut args: Vec<_> = call.args.iter().collect();
    for arg in args.iter_mut().filter(|_| only_reads) {
        let excerpt = Deferred::of(arg)?.map(|it| it.excerpt(arg, site, may_lend)).transpose()?;
        excerpt.flatten().into_iter().for_each(|excerpt| *arg = excerpt);
    }
    let args = PyTuple::new(py, args)?;
    // The gradient of a whole product is meant to be made whole.
    let is_meant = matches!(operator.rows, Some(RowOp::Product(_))) && !lift.is_forward;
    for deferred in deferred_in(&Invocation { args: &args, ..*call })? {
        if !is_meant && !operator.rows.is_some_and(RowOp::may_be_inexact) {
            shared.tell(py, tiling::note_untileable)?;
        }
        deferred.fill(py, Reader { name: (!is_meant).then_some(name), site })?;
    }
    Ok(Outcome::Plain(args))
}

/// The `__torch_dispatch__` of deferred tensors, for where the recorder is not on.
#[pyfunction]
#[pyo3(signature = (func, types, args, kwargs=None))]
pub fn dispatch<'py>(
    func: &Bound<'py, PyAny>,
    #[expect(unused_variables, reason = "PyTorch passes it")] types: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    match meet_deferred(None, &Invocation { func, args, kwargs })? {
        Outcome::Done(result) => Ok(result),
        Outcome::Plain(args) => lowtide_hooks::as_dispatched(|_| func.call(args, kwargs)),
    }
}

/// Makes plain tensors of those in `value`, for a `reader` that goes around the dispatcher. If it
/// is `lasting`, no tensor of their width is deferred again.
#[pyfunction]
#[pyo3(signature = (value, reader, lasting=false))]
pub fn make_whole(value: &Bound<'_, PyAny>, reader: &str, lasting: bool) -> PyResult<()> {
    let py = value.py();
    each_tensor(bindings(py)?, value, &mut |tensor| {
        let Some(deferred) = Deferred::of(tensor)? else { return Ok(()) };
        deferred.shared.tell(py, tiling::note_untileable)?;
        if lasting {
            let width = deferred.node().map(|node| node.width);
            deferred.shared.tell(py, |session| tiling::rule_out(session, width))?;
        }
        deferred.fill(py, Reader { name: Some(reader), site: None })
    })
}

/// The forward of a custom Function may hand its `args` to any kernel, which may write to them.
pub fn before_function(
    shared: &SharedSession,
    name: &str,
    args: &Bound<'_, PyTuple>,
) -> PyResult<()> {
    let torch = bindings(args.py())?;
    make_whole(args, name, false)?;
    each_tensor(torch, args, &mut |tensor| match storage_of(tensor) {
        Ok(storage) if !is_parameter(torch, tensor)? => shared.tiles.before_write(shared, &storage),
        _ => Ok(()),
    })
}

/// An op is about to run on plain tensors, and may write to some.
pub fn before_op(
    shared: &SharedSession,
    operator: &Operator,
    call: &Invocation<'_, '_>,
) -> PyResult<()> {
    let torch = bindings(call.func.py())?;
    for index in (0..operator.rule.writes.len()).filter(|&index| operator.rule.writes[index]) {
        let by_name = || call.kwargs?.get_item(&operator.argument_names[index]).ok().flatten();
        let Some(arg) = call.args.get_item(index).ok().or_else(by_name) else { continue };
        each_tensor(torch, &arg, &mut |tensor| {
            storage_of(tensor).map_or(Ok(()), |storage| shared.tiles.before_write(shared, &storage))
        })?;
    }
    Ok(())
}

fn shape_of(torch: &Bindings, object: &Bound<'_, PyAny>) -> PyResult<Option<TensorShape>> {
    Ok(is_tensor(torch, object)?.then(|| Header::of(torch, object)).flatten().map(|it| it.shape(1)))
}

/// The rows and the width of a tensor of these sizes.
fn as_matrix(sizes: &[i64]) -> (u64, u64) {
    let (&width, lead) = sizes.split_last().unwrap_or((&1, &[]));
    (lead.iter().fold(1, |rows: u64, &size| rows.saturating_mul(size as u64)), width as u64)
}

/// The sizes of a product's result, and how many elements it sums over.
fn product_of(
    torch: &Bindings,
    args: &Bound<'_, PyTuple>,
    left: usize,
) -> PyResult<Option<(u64, u64, u64)>> {
    let shapes =
        shape_of(torch, &args.get_item(left)?)?.zip(shape_of(torch, &args.get_item(left + 1)?)?);
    Ok(shapes.map(|(left, right)| {
        let (rows, inner) = as_matrix(&left.sizes);
        (rows, as_matrix(&right.sizes).1, inner)
    }))
}

/// For an op in forward whose arguments are all plain. Returns its result, if that is deferred.
pub fn begin_chain<'py>(
    recorder: &Recorder,
    operator: &Arc<Operator>,
    call: &Invocation<'_, 'py>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, shared) = (call.func.py(), &recorder.session);
    let torch = bindings(py)?;
    let first = || {
        let tensors =
            call.args.iter().take(2).map(|it| Ok(shape_of(torch, &it)?.map(|shape| (it, shape))));
        let tensors = tensors
            .filter_map(Result::transpose)
            .collect::<PyResult<smallvec::SmallVec<[_; 2]>>>()?;
        Ok::<_, PyErr>(tensors.into_iter().rev().max_by_key(|it| it.1.elements()))
    };
    let (tensor, (rows, width), seed) = match operator.rows {
        Some(RowOp::Product(left)) => {
            let Some((rows, width, inner)) = product_of(torch, call.args, left)? else {
                return Ok(None);
            };
            let right = call.args.get_item(left + 1)?;
            let trains_weight =
                width >= NARROWEST && requires_grad(&right)? && torch.may_build_graph(py)?;
            let is_batched =
                shape_of(torch, &right)?.is_some_and(|it| as_matrix(&it.sizes).0 > inner);
            (right, (rows, width), Seed::Product { inner, is_batched, trains_weight })
        }
        Some(RowOp::Embedding) => {
            let rows = shape_of(torch, &call.args.get_item(0)?)?.map(|it| as_matrix(&it.sizes).0);
            return shared
                .tell(py, |session| tiling::note_vocabulary(session, rows))
                .map(|()| None);
        }
        Some(
            op @ (RowOp::Pointwise { .. } | RowOp::Along(_, Along::Softmax | Along::LogSumExp)),
        ) => {
            let Some((tensor, shape)) = first()? else { return Ok(None) };
            let (rows, width) = as_matrix(&shape.sizes);
            let is_wide = width >= NARROWEST && shape.elements() >= FEWEST_ELEMENTS;
            if !is_wide || operator.rule.writes.contains(&true) || is_parameter(torch, &tensor)? {
                return Ok(None);
            }
            let is_loss = matches!(op, RowOp::Along(..)) && operator.name.contains("log");
            (tensor, (rows, width), if is_loss { Seed::Loss } else { Seed::Other })
        }
        _ => return Ok(None),
    };
    let Some(role) =
        shared.with(py, |session| Ok(tiling::role_of(session, (rows, width), seed)))?
    else {
        return Ok(None);
    };
    let parts = shared.with(py, |session| Ok(session.backend().kinds.take_apart(&tensor)?))?;
    let Some(kind) = parts.map(|it| it.layout.kind).filter(|kind| kind.is_float) else {
        return Ok(None);
    };
    let mut lift = Lift::new(shared, operator, call, true)?;
    if lift.needs_grad()? && recorder.settle_device(kind.device.tag) {
        recorder.relocate(py, kind.device.object.clone_ref(py))?;
        lift = Lift::new(shared, operator, call, true)?;
    }
    // Only these kernels are known well enough to say which tiles keep their bits.
    let is_known = kind.device.is_cpu || (kind.device.is_cuda && !kind.device.is_rocm);
    if !lift.may_defer || (lift.is_exact && !is_known) || kind.device.is_capturing(py)? {
        return Ok(None);
    }
    let candidate =
        Candidate { device: kind.device.tag, rows, width, item_bytes: kind.item_bytes, seed, role };
    let Some(way) = shared.with(py, |session| tiling::consider(session, candidate))? else {
        return Ok(None);
    };
    if !torch.helper(py, &torch.tiles.guard, ())?.is_truthy()? {
        return Ok(None);
    }
    extensions::watch(py, shared);
    let result = lift.run(&[], Some((way, width)))?;
    if let Some(site) = lift.site.filter(|_| result.is_some()) {
        shared.tell(py, |session| tiling::note_chain(session, site, candidate, way))?;
    }
    Ok(result)
}

/// For an op in a tiled node whose arguments are all plain. Returns its result, if that is deferred.
pub fn continue_chain<'py>(
    running: &Running,
    call: &Invocation<'_, 'py>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, Running { shared, node, .. }) = (call.func.py(), running);
    let torch = bindings(py)?;
    let operator = shared.with(py, |session| Ok(session.backend().operators.get(call.func)?))?;
    let is_wide = |(rows, width): (u64, u64)| width == node.width && rows >= FEWEST_ROWS;
    let has_wide_result = match operator.rows {
        _ if operator.rule.writes.contains(&true) => false,
        Some(RowOp::Product(0)) if node.narrows => {
            product_of(torch, call.args, 0)?.is_some_and(|(rows, width, _)| is_wide((rows, width)))
        }
        // Each checks its own sizes.
        Some(RowOp::Constant(_)) => true,
        Some(
            RowOp::Pointwise { .. }
            | RowOp::Along(_, Along::Softmax)
            | RowOp::NllBackward
            | RowOp::Pads,
        ) => {
            let sizes = |arg: Bound<'_, PyAny>| match arg.is_instance_of::<PyList>() {
                true => arg.extract::<Vec<i64>>().ok(),
                false => shape_of(torch, &arg).ok().flatten().map(|it| it.sizes.to_vec()),
            };
            call.args.iter().filter_map(sizes).any(|sizes| is_wide(as_matrix(&sizes)))
        }
        _ => false,
    };
    match has_wide_result {
        true => Lift::new(shared, &operator, call, false)?.run(&[], Some((Way::Tiled, node.width))),
        false => Ok(None),
    }
}
