//! Pointwise ops, and those that work along a row.

use std::sync::Arc;

use lowtide_ops::rows::{self, Along};
use lowtide_tile::{Grain, is_in_order};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::Node;
use super::job::{Collect, Finish, Job, Output};
use super::kernels::{Arg, Nature, Op, pin};
use super::lift::{Lift, Lifted, need};
use super::operand::{Operand, broadcast, pick};
use crate::tensors::is_tensor;

/// A result is wide if its rows are at least this long, and this share of its arguments' rows.
const WIDE: u64 = 128;
const WIDE_SHARE: u64 = 8;
/// A GPU's kernels read a row in vectors of up to so many bytes, from its first aligned element on.
const VECTOR_BYTES: u64 = 32;
const ALIGNED_ROWS: u64 = 16;

/// The call's tensors, or `None` if one cannot be read by rows.
fn operands<'py>(lift: &Lift<'_, 'py>) -> PyResult<Option<Vec<(usize, Operand<'py>)>>> {
    let mut operands = Vec::new();
    for (index, arg) in lift.call.args.iter().enumerate() {
        if is_tensor(lift.torch, &arg)? {
            operands.push((index, need!(lift.read(arg)?)));
        }
    }
    Ok(Some(operands))
}

/// The call's arguments, with a tile in the place of each tensor.
fn tile_args(lift: &Lift<'_, '_>, operands: &[(usize, Operand<'_>)]) -> Vec<Arg> {
    let mut args: Vec<_> = lift.call.args.iter().map(|it| Arg::Value(it.unbind())).collect();
    operands.iter().for_each(|(index, _)| args[*index] = Arg::Tile);
    if lift.operator.rule.writes.contains(&true) {
        args[0] = Arg::Copy;
    }
    args
}

/// A deferred result if `op` has one wide result, and otherwise a job.
pub fn conclude<'py>(
    lift: &Lift<'_, 'py>,
    (op, grain): (Op, Grain),
    inputs: Vec<Arc<Node>>,
    lead: &[i64],
) -> PyResult<Option<Lifted<'py>>> {
    let mut outputs = need!(lift.try_out(&op, &inputs, lead)?);
    let widest = inputs.iter().map(|it| it.width).max().unwrap_or(0);
    let node = lift.node(op, grain, inputs, lead.iter().product::<i64>() as u64, &outputs[0]);
    let writes = lift.operator.rule.writes.contains(&true);
    Ok(Some(match outputs.len() == 1 && (writes || node.width >= WIDE.max(widest / WIDE_SHARE)) {
        true => Lifted::Rows(node, outputs.remove(0).sizes),
        false => {
            Lifted::Job(Job { nodes: vec![node], collect: Collect::Rows, outputs, finish: None })
        }
    }))
}

pub fn pointwise<'py>(lift: &Lift<'_, 'py>, is_exact: bool) -> PyResult<Option<Lifted<'py>>> {
    let number = |it: Bound<'_, PyAny>| {
        is_tensor(lift.torch, &it).ok().filter(|it| !it).and_then(|_| it.extract().ok())
    };
    let name = &lift.operator.name;
    // Only `add.Scalar` and its relatives take `alpha` by position.
    let by_position = lift.operator.argument_names.iter().position(|it| it == "alpha");
    let alpha = lift
        .keyword("alpha")
        .or_else(|| lift.arg(by_position?))
        .map(|it| number(it).unwrap_or(f64::NAN));
    let is_exact = is_exact && rows::has_exact_scalars(name, alpha, lift.arg(1).and_then(number));
    need!((is_exact || !lift.is_exact).then_some(()));

    let operands = need!(operands(lift)?);
    let format = lift.keyword("memory_format").map(|it| it.to_string());
    let is_contiguous = format.as_deref() == Some("torch.contiguous_format");
    need!(
        (is_contiguous || operands.iter().all(|it| is_in_order(&it.1.layout.shape))).then_some(())
    );
    let sizes = need!(broadcast(operands.iter().map(|it| it.1.sizes())));
    let lead = need!(sizes.split_last()).1;
    let writes = lift.operator.rule.writes.contains(&true);
    need!(
        (!writes || (operands[0].1.node.is_some() && operands[0].1.sizes() == sizes)).then_some(())
    );
    let mut inputs = Vec::new();
    for (_, operand) in &operands {
        // A scalar has to stay one, since it has less of a say in the result's type.
        inputs.push(need!(match operand.sizes() {
            [] => operand.constant(lift)?,
            _ => operand.rows(lift, lead)?,
        }));
    }
    let kind = need!(inputs.iter().find(|it| it.rows > 0)).kind.clone();
    let op = need!(lift.own_op(tile_args(lift, &operands), &kind)?);
    let grain = pointwise_grain(&operands).filter(|_| is_exact);
    conclude(lift, need!(with_grain(lift, op, grain)), inputs, lead)
}

/// In half precision, the CPU rounds an integer operand first, unless it has one value for all
/// elements. A tile must not change which of the two it is.
fn pointwise_grain(operands: &[(usize, Operand<'_>)]) -> Option<Grain> {
    let all = || operands.iter().map(|it| (&it.1.layout.kind, &it.1.layout.shape));
    let has_halves = all().any(|(kind, _)| kind.is_float && kind.item_bytes < 4);
    let mut integers = all()
        .filter(|(kind, shape)| !kind.is_float && !kind.is_boolean && !shape.sizes.is_empty())
        .peekable();
    match has_halves && integers.peek().is_some() {
        true => integers
            .all(|(_, shape)| shape.extent() > shape.item_bytes)
            .then_some(Grain { alignment: 1, least: 2 }),
        false => Some(Grain::ANY),
    }
}

/// An op that keeps its bits on no `grain` may still be tiled if that is not asked for.
fn with_grain(lift: &Lift<'_, '_>, op: Op, grain: Option<Grain>) -> Option<(Op, Grain)> {
    match grain {
        Some(grain) => Some((op, grain)),
        None => (!lift.is_exact).then_some((Op { nature: Nature::Unsteady, ..op }, Grain::ANY)),
    }
}

/// The dimensions that an argument names, in order.
fn dimensions(arg: &Bound<'_, PyAny>, rank: i64) -> Option<Vec<i64>> {
    let all = arg.extract::<Vec<i64>>().or_else(|_| arg.extract().map(|it| vec![it])).ok()?;
    let within = |it: i64| (-rank..rank).contains(&it).then(|| it.rem_euclid(rank));
    let mut all: Vec<_> = all.into_iter().map(within).collect::<Option<_>>()?;
    all.sort_unstable();
    all.is_sorted_by(|a, b| a < b).then_some(all)
}

pub fn along<'py>(
    lift: &Lift<'_, 'py>,
    index: usize,
    along: Along,
) -> PyResult<Option<Lifted<'py>>> {
    let operands = need!(operands(lift)?);
    let first = &need!(operands.first()).1;
    let (lead, rank) = (first.lead(), first.sizes().len() as i64);
    let is_regular = |(_, it): &(usize, Operand<'_>)| {
        it.sizes().len() as i64 == rank && it.lead() == lead && is_in_order(&it.layout.shape)
    };
    need!((rank > 0 && operands.iter().all(is_regular)).then_some(()));
    let named = match lift.arg(index) {
        Some(arg) => need!(dimensions(&arg, rank)),
        None if lift.operator.name.contains("topk") => vec![rank - 1],
        None => Vec::new(),
    };
    if named == [0] && rank > 2 && first.sizes()[0] == 2 && along == Along::LogSumExp {
        return of_pair(lift, first);
    }
    if named != [rank - 1] {
        let is_sum = matches!(along, Along::Sum | Along::Mean) && first.layout.kind.is_float;
        return if is_sum && !lift.is_exact { across_rows(lift, first, &named) } else { Ok(None) };
    }
    let mut args = tile_args(lift, &operands);
    if let Some(arg) = lift.arg(index) {
        args[index] =
            if arg.extract::<i64>().is_ok() { lift.value(-1)? } else { lift.value([-1])? };
    }
    // A narrow result is made once, so its rounding matters only if it has to be exact.
    let grain = match along {
        Along::Sum | Along::Mean | Along::LogSumExp if !lift.is_exact => Some(Grain::ANY),
        _ => grain_along(&operands, along, &mut args),
    };
    let inputs = operands.iter().map(|(_, operand)| operand.rows(lift, lead));
    let inputs = need!(inputs.collect::<PyResult<Option<Vec<_>>>>()?);
    need!((!rows::returns_elements(&lift.operator.name) || pin(&inputs[0])).then_some(()));
    let op = need!(lift.own_op(args, &first.layout.kind)?);
    conclude(lift, need!(with_grain(lift, op, grain)), inputs, lead)
}

/// A `logsumexp` of two stacked tensors, which mixes distributions. Two terms add in either order.
fn of_pair<'py>(lift: &Lift<'_, 'py>, pair: &Operand<'py>) -> PyResult<Option<Lifted<'py>>> {
    let both = need!(pair.rows(lift, pair.lead())?);
    let half = both.rows / 2;
    let inputs = [0, half].map(|first| {
        pick(vec![both.clone()], (first..first + half).map(|it| Some((0, it))).collect())
    });
    let keeps = lift.arg(2).map_or(Ok(false), |it| it.is_truthy())?;
    let lead = [&[1][..usize::from(keeps)], &pair.lead()[1..]].concat();
    let op = need!(lift.own_op(vec![Arg::Tile, Arg::Tile], &pair.layout.kind)?);
    let op = Op {
        function: lift.torch.tiles.logsumexp_of_pair.clone_ref(lift.py),
        operator: None,
        ..op
    };
    conclude(lift, (op, Grain::ANY), inputs.into(), &lead)
}

/// The tiles on which such an op keeps its bits, if any. It may change how `args` are passed.
fn grain_along(operands: &[(usize, Operand<'_>)], along: Along, args: &mut [Arg]) -> Option<Grain> {
    let first = &operands[0].1;
    let device = &first.layout.kind.device;
    match along {
        Along::Moves => Some(Grain::ANY),
        // A single row is shared among threads, and a strided one is summed in another order.
        _ if device.is_cpu => {
            let is_dense = along == Along::Softmax || first.layout.shape.strides.last() == Some(&1);
            is_dense.then_some(Grain { alignment: 1, least: 2 })
        }
        // Its factor is the number of rows over the number of elements, each rounded to a float.
        Along::Mean => None,
        _ if !device.is_cuda || device.is_rocm => None,
        _ => {
            for (index, operand) in operands {
                args[*index] = Arg::Skewed(skew_of(operand, along)?);
            }
            let sums = rows::least_rows_of_a_sum(first.width(), device.multiprocessors);
            let least = if along == Along::Softmax { 1 } else { sums };
            Some(Grain { alignment: ALIGNED_ROWS, least })
        }
    }
}

/// How many elements past an aligned address a GPU's kernel would find the first row, if the rows
/// of a contiguous tile would then all be aligned as they are in the whole.
fn skew_of(operand: &Operand<'_>, along: Along) -> Option<u64> {
    let (shape, offset) = (&operand.layout.shape, operand.layout.offset);
    let vector = VECTOR_BYTES / shape.item_bytes;
    let (&last, strides) = shape.strides.split_last()?;
    let is_aligned = |elements: u64| elements.is_multiple_of(vector);
    match along {
        _ if shape.is_dense() => Some(offset % vector),
        Along::Sum => (last == 1
            && strides
                .iter()
                .map(|&it| it as u64)
                .chain([offset, operand.width()])
                .all(is_aligned))
        .then_some(0),
        _ => Some(0),
    }
}

/// A sum or a mean over several rows, which is not exact. No `named` dimension means all.
fn across_rows<'py>(
    lift: &Lift<'_, 'py>,
    operand: &Operand<'py>,
    named: &[i64],
) -> PyResult<Option<Lifted<'py>>> {
    let (py, lead, kind) = (lift.py, operand.lead(), &operand.layout.kind);
    let node = need!(operand.rows(lift, lead)?);
    let keeps = lift.arg(2).map_or(Ok(false), |it| it.is_truthy())?;
    let has_own_type = lift.keyword("dtype").is_none();
    if named.iter().copied().eq(0..lead.len() as i64) && !named.is_empty() {
        need!((lift.operator.name.starts_with("aten.sum") && has_own_type).then_some(()));
        let mut sizes = vec![1; if keeps { lead.len() } else { 0 }];
        sizes.push(node.width as i64);
        let outputs = vec![Output { kind: kind.clone(), sizes }];
        return lift
            .within_node(Job { nodes: vec![node], collect: Collect::Sum, outputs, finish: None })
            .map(Some);
    }
    need!(named.last().is_none_or(|&last| last == lead.len() as i64).then_some(()));
    let dtype = intern!(py, "dtype");
    let (wide, kwargs) = (lift.torch.tiles.sum_type.bind(py), PyDict::new(py));
    kwargs
        .set_item(dtype, lift.torch.bare(py, || wide.call1((kind.empty(py),))?.getattr(dtype))?)?;
    let name = need!(lift.operator.name.split('.').nth(1));
    let mut op = Op::new(lift.aten(name)?, vec![Arg::Tile, lift.value([-1])?, lift.value(true)?]);
    op.kwargs = Some(kwargs.unbind());
    let result_type =
        lift.keyword("dtype").map_or_else(|| kind.empty(py).getattr(dtype), Ok)?.unbind();
    let again = same_op_on(lift);
    let finish = move |sums: Bound<'_, PyAny>| -> PyResult<_> {
        Ok(again(sums)?.call_method1("to", (&result_type,))?.unbind())
    };
    finished(
        lift,
        op,
        node,
        lead,
        Box::new(move |sums| Ok(finish(sums.clone())?.into_bound(sums.py()))),
    )
}

/// `any` or `all` of every element.
pub fn logical<'py>(lift: &Lift<'_, 'py>) -> PyResult<Option<Lifted<'py>>> {
    let operand = need!(lift.operand(0)?);
    let name = if lift.operator.name.contains("any") { "any" } else { "all" };
    let op = Op::new(lift.aten(name)?, vec![Arg::Tile, lift.value(-1)?]);
    finished(lift, op, need!(operand.rows(lift, operand.lead())?), operand.lead(), same_op_on(lift))
}

/// Runs the op with another first argument, and none of its keywords.
fn same_op_on(lift: &Lift<'_, '_>) -> Finish {
    let function = lift.operator.run.clone_ref(lift.py);
    let rest: Vec<_> = lift.call.args.iter().skip(1).map(Bound::unbind).collect();
    Box::new(move |first| {
        let py = first.py();
        let args: Vec<_> =
            [first].into_iter().chain(rest.iter().map(|it| it.bind(py).clone())).collect();
        function.bind(py).call1(PyTuple::new(py, args)?)
    })
}

/// Reduces each row of `node` with `op`, and all of those with `finish`.
fn finished<'py>(
    lift: &Lift<'_, 'py>,
    op: Op,
    node: Arc<Node>,
    lead: &[i64],
    finish: Finish,
) -> PyResult<Option<Lifted<'py>>> {
    Ok(match need!(conclude(lift, (op, Grain::ANY), vec![node], lead)?) {
        Lifted::Job(job) => Some(Lifted::Job(Job { finish: Some(finish), ..job })),
        _ => None,
    })
}
