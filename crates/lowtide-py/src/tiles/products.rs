//! Matrix products: those that begin a chain, and those that read one.

use std::sync::Arc;

use lowtide_budget::tiling::Way;
use lowtide_tile::{Body, Grain, Parts};
use lowtide_units::Bytes;
use pyo3::prelude::*;

use super::cache::Cache;
use super::job::{Collect, Job, Output};
use super::kernels::{Arg, Nature, Op};
use super::lift::{Lift, Lifted, need};
use super::operand::Operand;
use super::{Graph, Node, TorchParts};

/// The left factor is the argument with the index `first`. `way` is given if no factor is deferred.
pub fn product<'py>(
    lift: &Lift<'_, 'py>,
    first: usize,
    way: Option<Way>,
) -> PyResult<Option<Lifted<'py>>> {
    let operands = (0..first + 2).map(|index| lift.operand(index));
    let mut operands = need!(operands.collect::<PyResult<Option<Vec<_>>>>()?);
    let [.., left, right] = &operands[..] else { return Ok(None) };
    let is_alike = |it: &Operand<'_>| TorchParts::are_alike(&it.layout.kind, &left.layout.kind);
    let inner = right.lead().last().map(|&it| it as u64);
    let rank = if lift.operator.name.contains("bmm") { 3 } else { 2 };
    need!([left, right].iter().all(|it| it.sizes().len() == rank).then_some(()));
    need!((operands.iter().all(is_alike) && inner == Some(left.width())).then_some(()));
    let op = need!(lift.own_op(operands.iter().map(|_| Arg::Tile).collect(), &left.layout.kind)?);
    let mut op = Op { nature: Nature::Product, ..op };
    if let Some(Way::Whole { inexact_saving }) = way {
        return whole(lift, op, &operands, inexact_saving);
    }
    // Beside a whole product, tiling this one would change bits and save nothing.
    let graph = Graph::of(operands.iter().filter_map(|it| it.node.as_ref()));
    let is_tiled = way.is_some() || graph.nodes().iter().any(|it| it.multiplies());
    need!((is_tiled && !lift.is_exact).then_some(()));
    // `einsum` multiplies batches of one matrix.
    let batch = left.sizes()[..left.sizes().len() - 2].to_vec();
    need!((batch.iter().all(|&it| it == 1) && right.sizes().starts_with(&batch)).then_some(()));
    for Operand { layout, .. } in operands.iter_mut().filter(|_| !batch.is_empty()) {
        layout.shape.sizes.remove(0);
        layout.shape.strides.remove(0);
        op.function = lift.aten("mm")?;
        op.operator = Some(op.function.getattr(lift.py, "default")?);
    }
    let [.., left, right] = &operands[..] else { return Ok(None) };
    let sizes = [&batch[..], &[left.sizes()[0], right.sizes()[1]]].concat();
    let output = Output { kind: left.layout.kind.clone(), sizes };
    let is_transposed =
        left.node.is_some() && left.layout.shape.strides[0] == 1 && left.sizes()[0] > 1;
    match right.node.is_some() || is_transposed {
        true if first == 0 => over_rows(lift, left, right, output),
        true => Ok(None),
        false => by_rows(lift, op, &operands, output),
    }
}

/// A bias has to be the same for each row, and to fit.
fn has_plain_bias(operands: &[Operand<'_>]) -> bool {
    let [bias, _, right] = operands else { return true };
    bias.sizes().len() <= 2
        && bias.layout.shape.elements() == bias.width()
        && bias.width() == right.width()
}

fn whole<'py>(
    lift: &Lift<'_, 'py>,
    mut op: Op,
    operands: &[Operand<'py>],
    saving: Bytes,
) -> PyResult<Option<Lifted<'py>>> {
    let [.., left, right] = operands else { return Ok(None) };
    let batch = ..left.sizes().len() - 2;
    need!((left.lead()[batch] == right.lead()[batch] && has_plain_bias(operands)).then_some(()));
    let inputs =
        need!(operands.iter().map(|it| it.constant(lift)).collect::<PyResult<Option<Vec<_>>>>()?);
    let kind = left.layout.kind.clone();
    let shape = (left.lead().iter().product::<i64>() as u64, right.width(), kind.item_bytes);
    op.cost = lift.cost(&inputs, shape, &kind);
    let cache = Cache::new(
        Bytes(shape.0 * shape.1 * shape.2),
        saving,
        lift.needs_grad()?,
        lift.counts.clone(),
    );
    let node = Node::new(kind, shape, Body::Whole(op, cache), inputs);
    lift.shared.tiles.add_product(&node);
    Ok(Some(Lifted::Rows(node, [left.lead(), &[right.width() as i64]].concat())))
}

/// Each row of the result comes from that row of the left factor.
fn by_rows<'py>(
    lift: &Lift<'_, 'py>,
    op: Op,
    operands: &[Operand<'py>],
    output: Output,
) -> PyResult<Option<Lifted<'py>>> {
    let [bias @ .., left, right] = operands else { return Ok(None) };
    need!(has_plain_bias(operands).then_some(()));
    let mut inputs: Vec<Option<Arc<Node>>> =
        bias.iter().map(|it| it.constant(lift)).collect::<PyResult<_>>()?;
    inputs.extend([left.rows(lift, left.lead())?, right.constant(lift)?]);
    let inputs = need!(inputs.into_iter().collect::<Option<Vec<_>>>());
    let node = lift.node(op, Grain::ANY, inputs, left.sizes()[0] as u64, &output);
    if right.width() >= left.width() {
        return Ok(Some(Lifted::Rows(node, output.sizes)));
    }
    lift.within_node(Job {
        nodes: vec![node],
        collect: Collect::Rows,
        outputs: vec![output],
        finish: None,
    })
    .map(Some)
}

/// The product sums over the rows of a deferred factor, as the gradient of a weight does.
fn over_rows<'py>(
    lift: &Lift<'_, 'py>,
    left: &Operand<'py>,
    right: &Operand<'py>,
    output: Output,
) -> PyResult<Option<Lifted<'py>>> {
    let mut transposed = Operand {
        tensor: left.tensor.clone(),
        layout: left.layout.clone(),
        node: left.node.clone(),
    };
    transposed.layout.shape.sizes.reverse();
    transposed.layout.shape.strides.reverse();
    let nodes =
        vec![need!(transposed.rows(lift, right.lead())?), need!(right.rows(lift, right.lead())?)];
    let outputs = vec![output];
    lift.within_node(Job { nodes, collect: Collect::Product, outputs, finish: None }).map(Some)
}
