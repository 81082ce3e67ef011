//! Constants, and ops that copy rows to other places.
//!
//! Such an op is run on the rows' numbers, which start at 1, so PyTorch itself says where each goes.

use std::sync::Arc;

use lowtide_ops::rows::Fill;
use lowtide_tile::{Body, FEWEST_ROWS, Grain, RowMap, is_in_order};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{IntoPyObjectExt, intern};

use super::job::{Collect, Job, Output};
use super::kernels::{Arg, Nature, Op, op_of, pin};
use super::lift::{Lift, Lifted, need};
use super::operand::{Operand, broadcast, pick};
use super::{Node, rowwise};
use crate::tensors::is_tensor;

/// A constant whose rows have this `width`, or a flat one with a whole number of them.
pub fn constant<'py>(
    lift: &Lift<'_, 'py>,
    fill: Fill,
    width: u64,
) -> PyResult<Option<Lifted<'py>>> {
    let (py, name) = (lift.py, &lift.operator.name);
    let mut args: Vec<_> = lift.call.args.iter().collect();
    let is_like = name.contains("_like");
    let place = usize::from(name.contains("new_"));
    let sizes: Vec<i64> = match is_like {
        true => need!(lift.operand(0)?.filter(|it| is_in_order(&it.layout.shape))).sizes().to_vec(),
        false => need!(args[place].extract().ok()),
    };
    let elements =
        sizes.iter().fold(1_u64, |count, &size| count.saturating_mul(size.max(0) as u64));
    let has_rows = sizes.last() == Some(&(width as i64))
        || (sizes.len() == 1 && elements.is_multiple_of(width));
    need!(
        (lift.may_defer && has_rows && elements / width >= FEWEST_ROWS && sizes.len() <= 5)
            .then_some(())
    );
    if name.contains("strided") {
        let shape = lowtide_ops::TensorShape {
            sizes: sizes[..].into(),
            strides: args[2].extract::<Vec<i64>>()?.into(),
            item_bytes: 1,
        };
        need!((shape.is_dense() && is_in_order(&shape)).then_some(()));
        args[2] = [1, 1].into_bound_py_any(py)?;
    }
    need!(
        lift.keyword("memory_format")
            .is_none_or(|it| !it.to_string().contains("channels"))
            .then_some(())
    );
    // The same call for no elements gives the type and the device.
    args[place] = match is_like {
        true => {
            lift.torch.bare(py, || args[0].call_method1(intern!(py, "new_empty"), ([0, 0],)))?
        }
        false => [0, 0].into_bound_py_any(py)?,
    };
    let kind = need!(lift.take_apart(&lift.call_bare(&PyTuple::new(py, &args)?)?)?).layout.kind;
    let (value, nature) = match fill {
        Fill::Zero => (lift.value(0)?, Nature::Zeros),
        Fill::One => (lift.value(1)?, Nature::Other),
        Fill::Given(index) => (lift.value(&args[index])?, Nature::Other),
    };
    let op = Op {
        nature,
        ..Op::new(
            lift.aten("new_full")?,
            vec![lift.value(kind.empty(py))?, Arg::Sizes(width), value],
        )
    };
    let shape = (elements / width, width, kind.item_bytes);
    Ok(Some(Lifted::Rows(Node::new(kind, shape, Body::Op(op, Grain::ANY), Vec::new()), sizes)))
}

/// The numbers of the rows of `operand`, from `first` on, on the host or beside it.
fn numbers<'py>(
    lift: &Lift<'_, 'py>,
    operand: &Operand<'py>,
    first: u64,
    is_beside: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, sizes) = (lift.py, [operand.lead(), &[1]].concat());
    let device = is_beside.then_some(&operand.layout.kind.device.torch_device);
    lift.torch.bare(py, || lift.torch.tiles.number_rows.bind(py).call1((first, sizes, device)))
}

/// The sizes and elements of a contiguous result. Any other would have had other strides.
fn read_numbers(
    lift: &Lift<'_, '_>,
    result: PyResult<Bound<'_, PyAny>>,
) -> PyResult<Option<(Vec<i64>, Vec<u64>)>> {
    let py = lift.py;
    let result = match result {
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => return Ok(None),
        result => result?,
    };
    lift.torch.bare(py, || {
        need!(result.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?.then_some(()));
        let elements: Vec<u64> =
            result.call_method0("flatten")?.call_method0("tolist")?.extract()?;
        let sizes: Vec<i64> = result.getattr(intern!(py, "shape"))?.extract()?;
        Ok((!elements.is_empty() && sizes.len() <= 5).then_some((sizes, elements)))
    })
}

/// Runs the op with `args`, which have numbers for the rows of `sources`.
fn rearranged<'py>(
    lift: &Lift<'_, 'py>,
    sources: &[Operand<'py>],
    args: Vec<Bound<'py, PyAny>>,
) -> PyResult<Option<Lifted<'py>>> {
    let is_alike = |it: &Operand<'_>| {
        let (own, first) = (&it.layout.kind, &sources[0].layout.kind);
        (own.dtype_address, own.device.tag, it.width())
            == (first.dtype_address, first.device.tag, sources[0].width())
            && is_in_order(&it.layout.shape)
    };
    need!((!sources.is_empty() && sources.iter().all(is_alike)).then_some(()));
    let (mut sizes, numbers) =
        need!(read_numbers(lift, lift.call_bare(&PyTuple::new(lift.py, args)?))?);
    let nodes = need!(
        sources.iter().map(|it| it.rows(lift, it.lead())).collect::<PyResult<Option<Vec<_>>>>()?
    );
    let starts: Vec<u64> = nodes
        .iter()
        .scan(1, |next, node| Some(std::mem::replace(next, *next + node.rows)))
        .collect();
    let origin = |number: u64| {
        let source = starts.partition_point(|&start| start <= number).checked_sub(1)?;
        Some((source, number - starts[source]))
    };
    *need!(sizes.last_mut().filter(|last| **last == 1)) = nodes[0].width as i64;
    Ok(Some(Lifted::Rows(pick(nodes, numbers.into_iter().map(origin).collect()), sizes)))
}

fn is_last(dimension: i64, rank: usize) -> bool {
    dimension == -1 || dimension == rank as i64 - 1
}

/// `cat`, `stack` or `index_select`, whose dimension is the argument with this index.
pub fn join<'py>(lift: &Lift<'_, 'py>, index: usize) -> PyResult<Option<Lifted<'py>>> {
    let mut args: Vec<_> = lift.call.args.iter().collect();
    let is_list = !is_tensor(lift.torch, &args[0])?;
    let tensors: Vec<_> = if is_list { args[0].extract()? } else { vec![args[0].clone()] };
    let sources =
        need!(tensors.into_iter().map(|it| lift.read(it)).collect::<PyResult<Option<Vec<_>>>>()?);
    let rank = sources[0].sizes().len() + usize::from(lift.operator.name.contains("stack"));
    let dimension = lift.arg(index).map_or(Ok(0), |it| it.extract())?;
    need!((!is_last(dimension, rank) && (is_list || sources[0].node.is_some())).then_some(()));
    let (mut first, mut all) = (1, Vec::new());
    for source in &sources {
        all.push(numbers(lift, source, first, !is_list)?);
        first += source.layout.shape.elements() / source.width();
    }
    args[0] = if is_list { all.into_bound_py_any(lift.py)? } else { all.remove(0) };
    rearranged(lift, &sources, args)
}

/// `slice_backward` or `select_backward`.
pub fn pad<'py>(lift: &Lift<'_, 'py>) -> PyResult<Option<Lifted<'py>>> {
    let (gradient, mut args) = (need!(lift.operand(0)?), Vec::from_iter(lift.call.args));
    let (mut sizes, dimension): (Vec<i64>, i64) = (args[1].extract()?, args[2].extract()?);
    let (rank, width) = (sizes.len(), *need!(sizes.last()));
    if !is_last(dimension, rank) {
        sizes[rank - 1] = 1;
        (args[0], args[1]) =
            (numbers(lift, &gradient, 1, false)?, sizes.into_bound_py_any(lift.py)?);
        return rearranged(lift, &[gradient], args);
    }
    need!((gradient.sizes().len() == rank && gradient.lead() == &sizes[..rank - 1]).then_some(()));
    let mut tile_args = vec![Arg::Tile, Arg::Sizes(width as u64), lift.value(1)?];
    tile_args.extend(args.into_iter().skip(3).map(|it| Arg::Value(it.unbind())));
    let op = need!(lift.own_op(tile_args, &gradient.layout.kind)?);
    rowwise::conclude(
        lift,
        (op, Grain::ANY),
        vec![need!(gradient.rows(lift, gradient.lead())?)],
        gradient.lead(),
    )
}

/// What an index picks.
enum Picked<'py> {
    /// Whole rows.
    Rows,
    /// Single elements, as in `x[range(n), labels]`: the result's sizes, and the number of each
    /// element's row. The tensor has their columns, one in each of its rows.
    Elements(Vec<i64>, Vec<u64>, Operand<'py>),
}

fn picked<'py>(lift: &Lift<'_, 'py>, operand: &Operand<'py>) -> PyResult<Option<Picked<'py>>> {
    let (py, rank, list) = (lift.py, operand.sizes().len(), need!(lift.arg(1)));
    let mut indices = Vec::new();
    for index in list.extract::<Vec<Option<Bound<'py, PyAny>>>>()? {
        indices.push(match index {
            Some(index) => Some(need!(lift.read(index)?.filter(|it| it.node.is_none()))),
            None => None,
        });
    }
    let is_mask = |it: &Operand<'_>| it.layout.kind.item_bytes == 1;
    let spans = |index: &Option<Operand<'_>>| {
        index.as_ref().filter(|it| is_mask(it)).map_or(1, |it| it.sizes().len())
    };
    if indices.iter().map(spans).sum::<usize>() < rank {
        return Ok(Some(Picked::Rows));
    }
    let indices = need!(
        indices.into_iter().map(|it| it.filter(|it| !is_mask(it))).collect::<Option<Vec<_>>>()
    );
    let count: i64 = need!(broadcast(indices.iter().map(|it| it.sizes()))).iter().product();
    need!((count <= 2 * operand.lead().iter().product::<i64>()).then_some(()));
    let pick_from = |numbers: Bound<'py, PyAny>| {
        let index = lift.aten("index")?;
        lift.torch.bare(py, || {
            index.bind(py).call1((numbers.call_method1("expand", (operand.sizes(),))?, &list))
        })
    };
    let (sizes, rows) = need!(read_numbers(lift, pick_from(numbers(lift, operand, 1, true)?))?);
    let columns = (0, [operand.width()], &operand.layout.kind.device.torch_device);
    let columns =
        pick_from(lift.torch.bare(py, || lift.torch.tiles.number_rows.bind(py).call1(columns))?)?;
    let columns = lift.torch.bare(py, || columns.call_method1(intern!(py, "reshape"), (-1, 1)))?;
    Ok(Some(Picked::Elements(sizes, rows, need!(lift.read(columns)?))))
}

pub fn index<'py>(lift: &Lift<'_, 'py>) -> PyResult<Option<Lifted<'py>>> {
    let operand = need!(lift.operand(0)?.filter(|it| it.node.is_some()));
    let Picked::Elements(sizes, rows, columns) = need!(picked(lift, &operand)?) else {
        let args = vec![numbers(lift, &operand, 1, true)?, need!(lift.arg(1))];
        return rearranged(lift, &[operand], args);
    };
    let map = rows.iter().map(|&number| Some((0, number.checked_sub(1)?))).collect();
    let inputs = vec![
        pick(vec![need!(operand.rows(lift, operand.lead())?)], map),
        need!(columns.rows(lift, columns.lead())?),
    ];
    need!(pin(&inputs[0]).then_some(()));
    let op = Op::new(lift.aten("gather")?, vec![Arg::Tile, lift.value(1)?, Arg::Tile]);
    let output = Output { kind: operand.layout.kind, sizes };
    let node = lift.node(op, Grain::ANY, inputs, rows.len() as u64, &output);
    Ok(Some(Lifted::Job(Job {
        nodes: vec![node],
        collect: Collect::Rows,
        outputs: vec![output],
        finish: None,
    })))
}

/// The derivative of [`index`], which adds to zeros. No row may get more than one term.
pub fn index_put<'py>(lift: &Lift<'_, 'py>) -> PyResult<Option<Lifted<'py>>> {
    let (py, target, values) = (lift.py, need!(lift.operand(0)?), need!(lift.operand(2)?));
    let zeros = need!(target.rows(lift, target.lead())?.filter(|_| target.node.is_some()));
    let is_zero = op_of(&zeros).is_some_and(|op| op.nature == Nature::Zeros);
    let is_alike = values.layout.kind.dtype_address == target.layout.kind.dtype_address;
    need!((is_zero && is_alike && need!(lift.arg(3)).is_truthy()?).then_some(()));
    let spread = |numbers: &[u64], sources: Arc<Node>| {
        let mut origins = vec![None; zeros.rows as usize];
        for (row, &number) in (0..).zip(numbers) {
            origins
                .get_mut(number.checked_sub(1)? as usize)?
                .replace((0, row))
                .is_none()
                .then_some(())?;
        }
        Some(pick(vec![sources], origins.into_iter().collect::<RowMap>()))
    };
    let (op, inputs) = match need!(picked(lift, &target)?) {
        Picked::Rows => {
            let (index, numbers) = (lift.aten("index")?, numbers(lift, &target, 1, true)?);
            let rows = lift.torch.bare(py, || index.bind(py).call1((numbers, lift.arg(1))));
            let (sizes, rows) = need!(read_numbers(lift, rows)?);
            need!(
                (values.lead() == &sizes[..sizes.len() - 1] && values.width() == target.width())
                    .then_some(())
            );
            let values = need!(spread(&rows, need!(values.rows(lift, values.lead())?)));
            (Op::new(lift.aten("add")?, vec![Arg::Tile, Arg::Tile]), vec![zeros.clone(), values])
        }
        Picked::Elements(sizes, rows, columns) => {
            need!((values.sizes() == sizes && values.node.is_none()).then_some(()));
            let values = lift
                .torch
                .bare(py, || values.tensor.call_method1(intern!(py, "reshape"), (-1, 1)))?;
            let mut inputs = vec![zeros.clone()];
            for operand in [columns, need!(lift.read(values)?)] {
                inputs.push(need!(spread(&rows, need!(operand.rows(lift, operand.lead())?))));
            }
            (
                Op::new(
                    lift.aten("scatter_add")?,
                    vec![Arg::Tile, lift.value(1)?, Arg::Tile, Arg::Tile],
                ),
                inputs,
            )
        }
    };
    rowwise::conclude(lift, (op, Grain::ANY), inputs, target.lead())
}
