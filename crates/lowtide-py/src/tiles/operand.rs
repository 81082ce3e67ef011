//! An op's tensor arguments, as rows of nodes.

use std::sync::Arc;

use lowtide_budget::tiling;
use lowtide_tile::{Body, Grain, Lead, RowMap, RowView};
use pyo3::prelude::*;
use smallvec::smallvec;

use super::Node;
use super::kernels::{Arg, Op};
use super::leaves::Stored;
use super::lift::{Lift, need};
use crate::tensors::{Layout, Parts, storage_of};

/// A tensor argument.
pub struct Operand<'py> {
    pub tensor: Bound<'py, PyAny>,
    pub layout: Layout,
    /// Present if it is deferred: all of its storage.
    pub node: Option<Arc<Node>>,
}

impl Operand<'_> {
    pub fn sizes(&self) -> &[i64] {
        &self.layout.shape.sizes
    }

    /// Its sizes before the last.
    pub fn lead(&self) -> &[i64] {
        &self.sizes()[..self.sizes().len().saturating_sub(1)]
    }

    pub fn width(&self) -> u64 {
        self.sizes().last().map_or(1, |&it| it as u64)
    }

    fn stored(&self, lift: &Lift<'_, '_>) -> PyResult<Stored> {
        let parts = Parts { storage: storage_of(&self.tensor)?, layout: self.layout.clone() };
        if let Some(copy) = Stored::copy_if_cheap(&self.tensor, &parts)? {
            return Ok(copy);
        }
        let leaf = lift.shared.tiles.leaf(lift.shared, &self.tensor, &parts)?;
        // FSDP2 frees a unit's weights under their owner.
        if leaf.is_weight() && lift.shared.with(lift.py, |it| Ok(tiling::is_in_sharded_unit(it)))? {
            super::registry::copy_leaf(lift.py, lift.shared, &leaf)?;
        }
        Ok(Stored { leaf, layout: parts.layout })
    }

    /// A plain tensor that each tile gets whole.
    pub fn constant(&self, lift: &Lift<'_, '_>) -> PyResult<Option<Arc<Node>>> {
        need!(self.node.is_none().then_some(()));
        let kind = self.layout.kind.clone();
        let shape = (0, 0, kind.item_bytes);
        Ok(Some(Node::new(kind, shape, Body::Constant(self.stored(lift)?), Vec::new())))
    }

    /// The rows of a tensor, once its sizes before the last are broadcast to `lead`.
    pub fn rows(&self, lift: &Lift<'_, '_>, lead: &[i64]) -> PyResult<Option<Arc<Node>>> {
        let Layout { shape, offset, kind } = &self.layout;
        let Some(node) = &self.node else {
            let lead = need!(Lead::broadcast(shape, lead));
            let (step, rows) = match lead.single_step() {
                Some(step) => (step, lead.rows()),
                None => (lead.common_step(), lead.reach() / lead.common_step() + 1),
            };
            let mut stored = self.stored(lift)?;
            stored.layout.shape.sizes = smallvec![rows as i64, self.width() as i64];
            stored.layout.shape.strides = smallvec![step as i64, *need!(shape.strides.last())];
            let sizes = (rows, self.width(), kind.item_bytes);
            let node = Node::new(kind.clone(), sizes, Body::Stored(stored), Vec::new());
            let uneven =
                lead.single_step().is_none().then(|| lead.offsets().map(|it| Some((0, it / step))));
            return Ok(Some(uneven.map_or(node.clone(), |rows| pick(vec![node], rows.collect()))));
        };
        let view = need!(RowView::of(shape, *offset, node.width, lead));
        let mut node = node.clone();
        if !view.has_all(node.rows) {
            node = pick(
                vec![node],
                view.lead.offsets().map(|it| Some((0, view.first + it))).collect(),
            );
        }
        if view.columns != (0..node.width) {
            let args = vec![
                Arg::Tile,
                lift.value(1)?,
                lift.value(view.columns.start)?,
                lift.value(view.columns.end)?,
            ];
            let body = Body::Op(Op::new(lift.aten("slice")?, args), Grain::ANY);
            node = Node::new(
                kind.clone(),
                (node.rows, self.width(), kind.item_bytes),
                body,
                vec![node],
            );
        }
        Ok(Some(node))
    }
}

/// Rows of `sources`, which are alike in all but their length.
pub fn pick(sources: Vec<Arc<Node>>, map: RowMap) -> Arc<Node> {
    let (kind, shape) =
        (sources[0].kind.clone(), (map.rows(), sources[0].width, sources[0].item_bytes));
    Node::new(kind, shape, Body::Pick(map), sources)
}

/// The sizes to which all of these broadcast.
pub fn broadcast<'a>(all: impl IntoIterator<Item = &'a [i64]>) -> Option<Vec<i64>> {
    let mut reversed = Vec::new();
    for sizes in all {
        reversed.resize(reversed.len().max(sizes.len()), 1);
        for (known, &size) in reversed.iter_mut().zip(sizes.iter().rev()) {
            *known =
                if *known == 1 || size == *known { size } else { (size == 1).then_some(*known)? };
        }
    }
    reversed.reverse();
    Some(reversed)
}
