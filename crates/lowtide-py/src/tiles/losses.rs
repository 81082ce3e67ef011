//! The negative log likelihood, and arithmetic on a loss that is waiting for its backward.

use lowtide_ops::rows::RowOp;
use lowtide_tile::Grain;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::deferred::Deferred;
use super::job::{Collect, Finish, Job, Output};
use super::kernels::{Arg, new_empty};
use super::lift::{Lift, Lifted, need};
use super::pending::Pending;
use super::{Graph, Node, rowwise};
use crate::tensors::is_tensor;
use crate::torch::bindings;

/// ATen's number for `reduction="none"`.
const NO_REDUCTION: i64 = 0;

/// The plain vector with this index, with a row for each element.
fn column(lift: &Lift<'_, '_>, index: usize, rows: i64) -> PyResult<Option<std::sync::Arc<Node>>> {
    let mut vector =
        need!(lift.operand(index)?.filter(|it| it.node.is_none() && it.sizes() == [rows]));
    vector.layout.shape.sizes.push(1);
    vector.layout.shape.strides.push(1);
    vector.rows(lift, &[rows])
}

/// Each row's loss is picked from its tile. PyTorch's own kernel then adds those up, in its order.
pub fn nll<'py>(lift: &Lift<'_, 'py>) -> PyResult<Option<Lifted<'py>>> {
    let (py, input) = (lift.py, need!(lift.operand(0)?.filter(|it| it.sizes().len() == 2)));
    let (lead, kind) = (input.lead(), &input.layout.kind);
    let inputs = vec![need!(input.rows(lift, lead)?), need!(column(lift, 1, lead[0])?)];
    let (reduction, ignored): (i64, i64) =
        (need!(lift.arg(3)).extract()?, need!(lift.arg(4)).extract()?);
    if lift.arg(2).is_some() {
        need!(lift.operand(2)?.filter(|it| it.node.is_none() && it.sizes() == &input.sizes()[1..]));
    }
    let copy =
        |index| lift.arg(index).map(|it| it.call_method0(intern!(py, "clone")).map(Bound::unbind));
    let (target, weight) =
        lift.torch.bare(py, || Ok((copy(1).transpose()?, copy(2).transpose()?)))?;
    let reduce: Finish = Box::new(move |losses| {
        let py = losses.py();
        bindings(py)?
            .tiles
            .nll_of_rows
            .bind(py)
            .call1((losses, &target, &weight, reduction, ignored))
    });

    let args = vec![
        Arg::Tile,
        Arg::Vector,
        Arg::Value(py.None()),
        lift.value(NO_REDUCTION)?,
        lift.value(ignored)?,
    ];
    let losses = Output { kind: kind.clone(), sizes: lead.to_vec() };
    let node =
        lift.node(need!(lift.own_op(args, kind)?), Grain::ANY, inputs, lead[0] as u64, &losses);
    let is_costly = Graph::of([&node]).nodes().iter().any(|it| it.multiplies());
    let mut job =
        Job { nodes: vec![node], collect: Collect::Rows, outputs: vec![losses], finish: None };
    let waits = is_costly
        && reduction != NO_REDUCTION
        && lift.may_defer
        && lift.is_forward
        && lift.needs_grad()?
        && lift.shared.with(py, |session| Ok(lowtide_budget::tiling::may_wait(session)))?;
    if !waits {
        return Ok(Some(Lifted::Job(Job { finish: Some(reduce), ..job })));
    }
    // Backward needs the total weight, but not the loss.
    let zeros = || new_empty(py, kind, lead)?.call_method0(intern!(py, "zero_"));
    let total_weight = lift.torch.bare(py, || reduce(zeros()?)?.get_item(1))?;
    job.finish = Some(Box::new(move |losses| reduce(losses)?.get_item(0)));
    Ok(Some(Lifted::Pending(
        job,
        Output { kind: kind.clone(), sizes: Vec::new() },
        Some(total_weight),
    )))
}

/// Its arguments are a gradient, the input, whose elements it does not read, the target, a weight
/// for each class, the reduction, the class to ignore and the total weight.
pub fn nll_backward<'py>(lift: &Lift<'_, 'py>) -> PyResult<Option<Lifted<'py>>> {
    let input = need!(lift.operand(1)?.filter(|it| it.sizes().len() == 2));
    let (lead, kind) = (input.lead(), &input.layout.kind);
    let (mut args, mut inputs) = (Vec::new(), Vec::new());
    for (index, arg) in lift.call.args.iter().enumerate() {
        let is_by_row = index == 2 || (index == 0 && need!(lift.arg(4)).eq(NO_REDUCTION)?);
        args.push(if index == 1 {
            Arg::Blank(kind.clone(), input.width())
        } else if is_by_row {
            inputs.push(need!(column(lift, index, lead[0])?));
            Arg::Vector
        } else if is_tensor(lift.torch, &arg)? {
            inputs.push(need!(need!(lift.read(arg)?).constant(lift)?));
            Arg::Tile
        } else {
            Arg::Value(arg.unbind())
        });
    }
    rowwise::conclude(lift, (need!(lift.own_op(args, kind)?), Grain::ANY), inputs, lead)
}

/// An op on scalars, as when a loss is divided by its tokens or scaled, waits along with them.
pub fn follow_pending<'py>(lift: &Lift<'_, 'py>, op: RowOp) -> PyResult<Option<Bound<'py, PyAny>>> {
    let is_pure =
        matches!(op, RowOp::Pointwise { .. }) && !lift.operator.rule.writes.contains(&true);
    need!((is_pure && lift.may_defer && lift.is_forward).then_some(()));
    let (py, mut kept, mut trial, mut tag) = (lift.py, Vec::new(), Vec::new(), None);
    for arg in lift.call.args {
        let (own, stand_in) = if let Some(deferred) = Deferred::of(&arg)? {
            let layout = deferred.layout_of(&arg)?;
            need!((deferred.node().is_none() && layout.shape.elements() == 1).then_some(()));
            tag = Some(layout.kind.device.tag);
            let ones =
                || new_empty(py, &layout.kind, &layout.shape.sizes)?.call_method1("fill_", (1,));
            (deferred.view(&arg, &layout)?, lift.torch.bare(py, ones)?)
        } else if is_tensor(lift.torch, &arg)? {
            need!(lift.read(arg.clone())?.filter(|it| it.layout.shape.elements() == 1));
            (lift.torch.bare(py, || arg.call_method0(intern!(py, "clone")))?, arg)
        } else {
            (arg.clone(), arg)
        };
        kept.push(own);
        trial.push(stand_in);
    }
    let result = lift.take_apart(&lift.call_bare(&PyTuple::new(py, trial)?)?)?;
    let layout = need!(result.filter(|it| Some(it.layout.kind.device.tag) == tag)).layout;
    let op = need!(lift.own_op(Vec::new(), &layout.kind)?);
    let pending = Pending::Op {
        function: op.function,
        args: PyTuple::new(py, kept)?.unbind(),
        kwargs: op.kwargs,
    };
    lift.wait(pending, Output { sizes: layout.shape.sizes.to_vec(), kind: layout.kind }).map(Some)
}
