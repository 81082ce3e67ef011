//! Turns one call of an op into a node or a job. `None` always means that the op cannot be tiled,
//! and that nothing has changed.

use std::sync::Arc;

use lowtide_budget::tiling::{self, Counts, Way};
use lowtide_ops::rows::RowOp;
use lowtide_ops::{OpClass, OpShapes, TensorShape};
use lowtide_tape::{Shape, Shaping, Site};
use lowtide_tile::{Body, Grain, RowView};
use lowtide_units::Bytes;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::smallvec;

use super::backward::{self, TiledNode};
use super::deferred::{Contents, Deferred, Fate};
use super::job::{Job, Output};
use super::kernels::{Arg, Op, Tiler, new_empty};
use super::leaves::Pins;
use super::operand::{Operand, pick};
use super::pending::{self, Pending};
use super::sweep::{Place, Sweep};
use super::{Node, losses, products, rearrange, rowwise};
use crate::dispatch::Invocation;
use crate::header::Header;
use crate::operators::Operator;
use crate::recorder::Recorder;
use crate::shared::SharedSession;
use crate::tensors::{Kind, Layout, Parts, each_tensor, is_tensor, requires_grad, storage_of};
use crate::torch::{Bindings, bindings};

/// Returns `Ok(None)` unless the expression is `Some`.
macro_rules! need {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => return Ok(None),
        }
    };
}
pub(super) use need;

/// What an op comes to.
pub enum Lifted<'py> {
    /// A wide result of these sizes, which stays deferred.
    Rows(Arc<Node>, Vec<i64>),
    /// Narrow results, which are made now.
    Job(Job),
    /// One that waits, and is followed among the op's results by one that is at hand.
    Pending(Job, Output, Option<Bound<'py, PyAny>>),
}

/// One call.
pub struct Lift<'a, 'py> {
    pub py: Python<'py>,
    pub torch: &'static Bindings,
    pub shared: &'a Arc<SharedSession>,
    pub operator: &'a Arc<Operator>,
    pub call: &'a Invocation<'a, 'py>,
    /// Present if the recorder has the op, outside any custom Function.
    pub site: Option<Site>,
    /// A wide result may stay deferred, since autograd will be followed.
    pub may_defer: bool,
    pub is_forward: bool,
    pub is_exact: bool,
    pub counts: Counts,
}

impl<'a, 'py> Lift<'a, 'py> {
    pub fn new(
        shared: &'a Arc<SharedSession>,
        operator: &'a Arc<Operator>,
        call: &'a Invocation<'a, 'py>,
        is_recorded: bool,
    ) -> PyResult<Self> {
        let (py, torch) = (call.func.py(), bindings(call.func.py())?);
        let asks = |question: &Py<PyAny>| question.call0(py)?.is_truthy(py);
        let is_recorded = is_recorded && asks(&torch.is_outside_function)?;
        let (terms, is_open, in_backward, site) = shared.with(py, |session| {
            let is_followed = is_recorded && session.in_step() && !session.in_backward();
            let site = is_followed
                .then(|| session.backend().sites.here(py, operator.index))
                .transpose()?;
            Ok((tiling::terms(session), tiling::may_defer(session), session.in_backward(), site))
        })?;
        let may_defer = match site {
            Some((_, is_compiled)) => is_open && !is_compiled && Recorder::hooks_are_on_top(py)?,
            // Between two tiled nodes, autograd adds up their gradients.
            None => in_backward && torch.graph_task(py)? != -1,
        };
        let may_defer = may_defer && !asks(&torch.is_inference_mode)? && !asks(&torch.is_tracing)?;
        let (counts, is_exact) = terms.unwrap_or((Counts::default(), true));
        let (site, is_forward) = (site.map(|it| it.0), !in_backward);
        Ok(Lift {
            py,
            torch,
            shared,
            operator,
            call,
            site,
            may_defer,
            is_forward,
            is_exact,
            counts,
        })
    }

    /// Returns the op's result. It is given `deferred` tensors, or else begins a chain of some width.
    pub fn run(
        &self,
        deferred: &[Arc<Deferred>],
        begins: Option<(Way, u64)>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let op = need!(self.operator.rows);
        let nodes: Vec<_> = deferred.iter().filter_map(|it| it.node()).collect();
        let width = nodes.iter().map(|node| node.width).chain(begins.map(|it| it.1)).max();
        if nodes.len() < deferred.len() && !matches!(op, RowOp::View | RowOp::Constant(_)) {
            if let Some(result) = losses::follow_pending(self, op)? {
                return Ok(Some(result));
            }
            pending::run_all(self.py, self.shared)?;
        }
        let lifted = match (op, width) {
            (RowOp::View, _) => None,
            (RowOp::Constant(fill), Some(width)) => rearrange::constant(self, fill, width)?,
            (RowOp::Constant(_), None) => None,
            (_, None) => return Ok(None),
            _ if nodes.iter().any(|node| node.is_too_long()) => return Ok(None),
            _ => Some(need!(self.lift(op, begins.map(|it| it.0))?)),
        };
        let node =
            self.site.zip(width).map(|(site, width)| self.note(site, width, &nodes)).transpose()?;
        let result = match lifted {
            Some(lifted) => need!(self.conclude(lifted)?),
            None if op == RowOp::View => need!(self.view(&deferred[0])?),
            // It takes only a shape from them.
            None if !deferred.is_empty() => self.call_bare(self.call.args)?,
            None => return Ok(None),
        };
        let node = node.flatten();
        node.iter().for_each(|&(sequence, node)| self.shared.tiles.add_node(sequence, node));
        if self.site.is_some() && op != RowOp::View {
            self.shared.with(self.py, |session| tiling::note_deferred(session, node.is_some()))?;
        }
        Ok(Some(result))
    }

    fn lift(&self, op: RowOp, way: Option<Way>) -> PyResult<Option<Lifted<'py>>> {
        match op {
            RowOp::Pointwise { is_exact } => rowwise::pointwise(self, is_exact),
            RowOp::Along(index, along) => rowwise::along(self, index, along),
            RowOp::Logical => rowwise::logical(self),
            RowOp::Nll => losses::nll(self),
            RowOp::NllBackward => losses::nll_backward(self),
            RowOp::Product(left) => products::product(self, left, way),
            RowOp::Joins(index) => rearrange::join(self, index),
            RowOp::Pads => rearrange::pad(self),
            RowOp::Index => rearrange::index(self),
            RowOp::IndexPut => rearrange::index_put(self),
            RowOp::View | RowOp::Constant(_) | RowOp::Embedding => Ok(None),
        }
    }

    /// Whether autograd has made a node for the op, or might have.
    pub fn needs_grad(&self) -> PyResult<bool> {
        let (py, mut needs_grad) = (self.py, false);
        each_tensor(self.torch, self.call.args, &mut |tensor| {
            needs_grad |= requires_grad(tensor)?;
            Ok(())
        })?;
        Ok(needs_grad && self.torch.is_grad_enabled(py)?)
    }

    /// Tells the tape's makers of an op in forward. Returns its autograd node, if it has one.
    fn note(
        &self,
        site: Site,
        width: u64,
        nodes: &[Arc<Node>],
    ) -> PyResult<Option<(u64, TiledNode)>> {
        let sequence = self.needs_grad()?.then(|| self.torch.newest_node(self.py)).transpose()?;
        let mut shape = Shape { shaping: Shaping::Follows, elements: 0, width };
        shape.elements = nodes.iter().map(|node| node.rows * node.width).max().unwrap_or(0);
        if let Some(RowOp::Product(left)) = self.operator.rows
            && let Some((left, right)) = self.operand(left)?.zip(self.operand(left + 1)?)
        {
            let rows = left.layout.shape.elements() / left.width();
            let (shaping, width) = (Shaping::Product(left.width()), right.width());
            shape = Shape { shaping, elements: rows * width, width };
        }
        if self.operator.rule.class != OpClass::View {
            self.shared.tell(self.py, |session| session.makers().note_op(site, shape, sequence))?;
        }
        let narrows = shape.width < width && !self.is_exact;
        Ok(sequence.map(|sequence| (sequence, TiledNode { width, narrows })))
    }

    fn view(&self, deferred: &Deferred) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (base, result) = (self.call.args.get_item(0)?, self.call_bare(self.call.args)?);
        let (storage, header) = (storage_of(&base)?, need!(Header::of(self.torch, &base)));
        let (mut views, mut are_alike) = (Vec::new(), true);
        each_tensor(self.torch, &result, &mut |view| {
            let is_alike = |own: Header| own.is_like(&header, self.torch.tiles.handler_keys);
            are_alike &= Header::of(self.torch, view).is_some_and(is_alike)
                && storage_of(view)?.is(&storage);
            views.push(view.clone());
            Ok(())
        })?;
        need!(are_alike.then_some(()));
        views.iter().filter(|it| !it.is(&base)).try_for_each(|view| deferred.adopt(view))?;
        Ok(Some(result))
    }

    fn conclude(&self, lifted: Lifted<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = self.py;
        match lifted {
            Lifted::Rows(..) if !self.may_defer => Ok(None),
            Lifted::Rows(node, _) if self.operator.rule.writes.contains(&true) => self.assign(node),
            Lifted::Rows(node, sizes) => {
                let fate = Fate::new(Some(self.counts.deferred.add(Bytes(node.bytes()))));
                let (output, pins) =
                    (Output { kind: node.kind.clone(), sizes }, Pins::of(py, [&node]));
                Deferred::create(
                    py,
                    self.shared,
                    output,
                    Contents::Rows(node, Arc::new(pins)),
                    fate,
                )
                .map(Some)
            }
            Lifted::Job(_) if self.operator.rule.writes.contains(&true) => Ok(None),
            Lifted::Job(job) => {
                let stream = job.nodes[0].kind.device.current_stream(py)?;
                let (place, _pins) = (
                    Place { shared: self.shared, stream, site: self.site },
                    Pins::of(py, &job.nodes),
                );
                Ok(Sweep::new(place, &[Arc::new(job)], false).run(py)?.pop())
            }
            Lifted::Pending(job, output, other) => {
                let pending = Pending::Job { _pins: Pins::of(py, &job.nodes), job: Arc::new(job) };
                let result = self.wait(pending, output)?;
                other
                    .map_or(Ok(result.clone()), |other| (result, other).into_bound_py_any(py))
                    .map(Some)
            }
        }
    }

    pub fn wait(&self, pending: Pending, output: Output) -> PyResult<Bound<'py, PyAny>> {
        Deferred::create(
            self.py,
            self.shared,
            output,
            Contents::Pending(Arc::new(pending)),
            Fate::new(None),
        )
    }

    /// `job` has one result, which waits if the end of a tiled node is sure to come.
    pub fn within_node(&self, job: Job) -> PyResult<Lifted<'py>> {
        let output = job.outputs[0].clone();
        Ok(if backward::running(self.py)?.is_some() {
            Lifted::Pending(job, output, None)
        } else {
            Lifted::Job(job)
        })
    }

    /// The op writes the rows of `node` to its first argument.
    fn assign(&self, mut node: Arc<Node>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let target = need!(self.operand(0)?);
        let (deferred, whole) = need!(Deferred::of(&target.tensor)?.zip(target.node.clone()));
        let Layout { shape, offset, .. } = &target.layout;
        let view = need!(RowView::of(shape, *offset, whole.width, target.lead()));
        // What autograd has saved of it would have to change too.
        need!((!deferred.fate.is_saved()).then_some(()));
        // PyTorch refuses some overlaps of a source and the target, and reads others as it writes.
        for source in self.call.args.iter().skip(1) {
            let is_own = Deferred::of(&source)?.is_some_and(|it| Arc::ptr_eq(&it, &deferred));
            if is_own && deferred.layout_of(&source)? != target.layout {
                return Ok(None);
            }
        }
        let mut origins: Vec<_> = (0..whole.rows).map(|row| Some((0, row))).collect();
        for (row, offset) in (0..).zip(view.lead.offsets()) {
            let earlier = origins[(view.first + offset) as usize].replace((1, row));
            if earlier.is_some_and(|(source, _)| source == 1) {
                return Ok(None);
            }
        }
        let is_whole = view.has_all(whole.rows);
        if view.columns != (0..whole.width) {
            let own = view.lead.offsets().map(|it| Some((0, view.first + it)));
            let rows =
                if is_whole { whole.clone() } else { pick(vec![whole.clone()], own.collect()) };
            let mut args = vec![Arg::Tile, Arg::Tile];
            for value in [1, view.columns.start, view.columns.end] {
                args.push(self.value(value)?);
            }
            let body = Body::Op(Op::new(self.aten("slice_scatter")?, args), Grain::ANY);
            let shape = (rows.rows, whole.width, whole.item_bytes);
            node = Node::new(whole.kind.clone(), shape, body, vec![rows, node]);
        }
        deferred.assign(
            self.py,
            if is_whole { node } else { pick(vec![whole, node], origins.into_iter().collect()) },
        );
        Ok(Some(target.tensor))
    }

    /// Runs the op with other arguments, where no mode or class sees it.
    pub fn call_bare(&self, args: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        self.torch.bare(self.py, || self.operator.run.bind(self.py).call(args, self.call.kwargs))
    }

    pub fn arg(&self, index: usize) -> Option<Bound<'py, PyAny>> {
        self.call.args.get_item(index).ok().filter(|it| !it.is_none())
    }

    pub fn keyword(&self, name: &str) -> Option<Bound<'py, PyAny>> {
        self.call.kwargs?.get_item(name).ok().flatten().filter(|it| !it.is_none())
    }

    /// The argument with this index, if it is a tensor that can be read by rows.
    pub fn operand(&self, index: usize) -> PyResult<Option<Operand<'py>>> {
        self.arg(index).map_or(Ok(None), |it| self.read(it))
    }

    pub fn read(&self, tensor: Bound<'py, PyAny>) -> PyResult<Option<Operand<'py>>> {
        if let Some(deferred) = Deferred::of(&tensor)? {
            let (layout, node) = (deferred.layout_of(&tensor)?, need!(deferred.node()));
            return Ok(Some(Operand { tensor, layout, node: Some(node) }));
        }
        let layout = need!(self.take_apart(&tensor)?).layout;
        Ok((layout.shape.elements() > 0).then_some(Operand { tensor, layout, node: None }))
    }

    /// `None` unless it is an ordinary tensor of real numbers.
    pub fn take_apart(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<Parts<'py>>> {
        need!(is_tensor(self.torch, tensor)?.then_some(()));
        let parts = self
            .shared
            .with(self.py, |session| Ok(session.backend().kinds.take_apart(tensor)?))?;
        Ok(parts.filter(|it| !it.layout.kind.is_complex && !it.layout.kind.is_neg))
    }

    pub fn value(&self, value: impl IntoPyObject<'py>) -> PyResult<Arg> {
        value.into_py_any(self.py).map(Arg::Value)
    }

    pub fn aten(&self, name: &str) -> PyResult<Py<PyAny>> {
        self.torch.tiles.aten.getattr(self.py, name)
    }

    /// The op itself with these arguments, under the settings of this moment.
    pub fn own_op(&self, args: Vec<Arg>, kind: &Kind) -> PyResult<Option<Op>> {
        let (py, mut has_tensor) = (self.py, false);
        let kwargs = self.call.kwargs.map(PyDictMethods::copy).transpose()?;
        let mut note = |_: &Bound<'_, PyAny>| {
            has_tensor = true;
            Ok(())
        };
        kwargs.iter().try_for_each(|it| each_tensor(self.torch, &it.values(), &mut note))?;
        let is_light = self.operator.rule.class == OpClass::Pointwise;
        let capture = |settings: &mut crate::backend_state::LastSettings| {
            settings.capture(is_light, false, None, kind.device.clone(), py)
        };
        let state =
            self.shared.with(py, |session| Ok(capture(&mut session.backend().settings)?))?;
        let (kwargs, state) =
            (kwargs.map(Bound::<PyDict>::unbind), need!(state.filter(|_| !has_tensor)));
        Ok(Some(Op {
            kwargs,
            state: Some(state),
            operator: Some(self.operator.object.clone_ref(py)),
            ..Op::new(self.operator.run.clone_ref(py), args)
        }))
    }

    /// Tries `op` on no rows. Returns the sizes of its results for `lead`, unless it raises.
    pub fn try_out(
        &self,
        op: &Op,
        inputs: &[Arc<Node>],
        lead: &[i64],
    ) -> PyResult<Option<Vec<Output>>> {
        let (py, mut tiler) = (self.py, Tiler::new(self.py)?);
        let empty = |input: &Arc<Node>| match &input.body {
            Body::Constant(stored) => lowtide_tile::Kernels::stored(&mut tiler, stored, None),
            _ => new_empty(py, &input.kind, &[0, input.width as i64]),
        };
        let result = self
            .torch
            .bare(py, || op.run(py, 0, inputs.iter().map(empty).collect::<PyResult<_>>()?));
        let result = match result {
            Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                return Ok(None);
            }
            result => result?,
        };
        let tag = inputs.iter().find(|it| it.rows > 0).map(|it| it.kind.device.tag);
        let mut outputs = Vec::new();
        each_tensor(self.torch, &result, &mut |tensor| {
            let layout = self.take_apart(tensor)?.map(|it| it.layout);
            let is_tile = |it: &Layout| matches!(it.shape.sizes[..], [0] | [0, (1..)]);
            let layout =
                layout.filter(|it| is_tile(it) && tag.is_none_or(|tag| tag == it.kind.device.tag));
            let output =
                |it: Layout| Output { sizes: [lead, &it.shape.sizes[1..]].concat(), kind: it.kind };
            outputs.push(layout.map(output));
            Ok(())
        })?;
        Ok(outputs.into_iter().collect::<Option<Vec<_>>>().filter(|it| !it.is_empty()))
    }

    /// The node of `op`, which makes `output` for each of so many `rows`.
    pub fn node(
        &self,
        mut op: Op,
        grain: Grain,
        inputs: Vec<Arc<Node>>,
        rows: u64,
        output: &Output,
    ) -> Arc<Node> {
        let item_bytes = output.kind.item_bytes;
        let width = output.bytes() / item_bytes / rows;
        op.cost = self.cost(&inputs, (rows, width, item_bytes), &output.kind);
        Node::new(output.kind.clone(), (rows, width, item_bytes), Body::Op(op, grain), inputs)
    }

    /// What the op would take on all the rows.
    pub fn cost(
        &self,
        inputs: &[Arc<Node>],
        result: (u64, u64, u64),
        kind: &Kind,
    ) -> lowtide_units::Nanos {
        let matrix = |(rows, width, item_bytes): (u64, u64, u64)| TensorShape {
            sizes: smallvec![rows as i64, width as i64],
            strides: smallvec![width as i64, 1],
            item_bytes,
        };
        let shape = |input: &Arc<Node>| match &input.body {
            Body::Constant(stored) => stored.layout.shape.clone(),
            _ => matrix((input.rows, input.width, input.item_bytes)),
        };
        let shapes: Vec<_> = inputs.iter().map(shape).collect();
        let (inputs, result) = (&shapes.iter().collect::<Vec<_>>(), &matrix(result));
        let call = OpShapes { inputs, result, is_transposed: false, uses_tf32: false };
        kind.device.speeds.unwrap_or_default().op_nanos(&self.operator.rule, call)
    }
}
