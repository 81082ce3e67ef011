//! Splits an op's arguments into storages, which the tape looks after, and a template for the rest.

use std::hash::{Hash, Hasher};

use lowtide_budget::forward::{Access, Operand};
use lowtide_ops::TensorShape;
use lowtide_units::{Bytes, Digest};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use rustc_hash::FxHasher;
use smallvec::SmallVec;

use crate::backend::Torch;
use crate::buffer::Source;
use crate::operators::Operator;
use crate::tensors::{Kinds, Layout, bytes_of, is_tensor, key_of, requires_grad};
use crate::torch::{Bindings, bindings};

enum Slot {
    Tensor {
        operand: usize,
        layout: Layout,
        needs_grad: bool,
    },
    /// The same object as the tensor with this index. Fused attention takes another path then.
    Again(usize),
    List(Vec<Slot>),
    Generator,
    Constant(Py<PyAny>),
}

/// An op's arguments without their storages.
#[derive(Default)]
pub struct Template {
    positional: Vec<Slot>,
    keywords: Vec<(Py<PyString>, Slot)>,
}

/// An op's arguments, taken apart.
pub struct Arguments {
    pub template: Template,
    pub operands: SmallVec<[Operand<Torch>; 3]>,
    /// Some tensor has no ordinary storage.
    pub has_opaque: bool,
    /// The arguments make the kernel add atomically.
    pub is_racy: bool,
    /// They make a convolution a transposed one.
    pub is_transposed: bool,
    pub generator: Option<Py<PyAny>>,
    pub needs_grad: bool,
    /// The bytes of the tensors, for [`lowtide_budget::Signature::size`].
    pub size: Bytes,
    is_opening: bool,
    names_dtype: bool,
    /// The address and operand of each distinct tensor so far.
    seen: SmallVec<[(usize, usize); 4]>,
    signature: FxHasher,
    /// Of what `signature` leaves out.
    details: FxHasher,
}

impl Arguments {
    pub fn new(
        kinds: &mut Kinds,
        operator: &Operator,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
        is_opening: bool,
    ) -> PyResult<Arguments> {
        let mut this = Arguments {
            template: Template { positional: Vec::with_capacity(args.len()), keywords: Vec::new() },
            operands: SmallVec::new(),
            has_opaque: false,
            is_racy: false,
            is_transposed: false,
            generator: None,
            needs_grad: false,
            size: Bytes::ZERO,
            is_opening,
            names_dtype: false,
            seen: SmallVec::new(),
            signature: FxHasher::with_seed(operator.signature as usize),
            details: FxHasher::default(),
        };
        let torch = bindings(args.py())?;
        let rule = &operator.rule;
        let mut split = |this: &mut Arguments, index: Option<usize>, value: &Bound<'_, PyAny>| {
            let flagged = |flags: &[bool]| index.and_then(|index| flags.get(index)) == Some(&true);
            let access = match (flagged(&rule.writes), flagged(&rule.overwrites)) {
                (false, _) => Access::Read,
                (true, false) => Access::Write,
                (true, true) => Access::Overwrite,
            };
            let is_switch = |switch| index.is_some() && index == switch;
            this.is_racy |= is_switch(rule.racy_switch) && value.is_truthy()?;
            this.is_transposed |= is_switch(rule.transposed_switch) && value.is_truthy()?;
            this.split(torch, kinds, value, access)
        };
        for (index, value) in args.iter().enumerate() {
            let slot = split(&mut this, Some(index), &value)?;
            this.template.positional.push(slot);
        }
        for (name, value) in kwargs.into_iter().flatten() {
            let name = name.cast_into::<PyString>()?;
            let text = name.to_str()?;
            let index = operator.argument_names.iter().position(|own| own == text);
            let slot = split(&mut this, index, &value)?;
            this.template.keywords.push((name.unbind(), slot));
        }
        Ok(this)
    }

    /// Equal for calls that allocate the same and take about as long.
    pub fn work(&self) -> Digest {
        Digest(self.signature.finish())
    }

    /// Seldom equal for calls with different templates.
    pub fn digest(&self) -> Digest {
        Digest::of((self.work(), self.details.finish()))
    }

    /// Whether they leave the default dtype no say. Integers and booleans are promoted to it.
    pub fn decide_dtype(&self) -> bool {
        let kinds = || self.operands.iter().map(|operand| &operand.tensor.kind);
        self.names_dtype
            || (kinds().any(|it| it.is_float) && kinds().all(|it| it.is_float || it.is_boolean))
    }

    fn split(
        &mut self,
        torch: &Bindings,
        kinds: &mut Kinds,
        value: &Bound<'_, PyAny>,
        access: Access,
    ) -> PyResult<Slot> {
        if value.is_exact_instance_of::<PyInt>() || value.is_exact_instance_of::<PyBool>() {
            value.extract::<i64>().unwrap_or(i64::MAX).hash(&mut self.signature);
        } else if value.is_none() || value.is_exact_instance_of::<PyFloat>() {
            value.is_none().hash(&mut self.signature);
            value
                .cast_exact::<PyFloat>()
                .ok()
                .map(|it| it.value().to_bits())
                .hash(&mut self.details);
        } else if is_tensor(torch, value)? {
            return self.split_tensor(kinds, value, access);
        } else if let Ok(list) = value.cast::<PyList>() {
            let items = list.iter().map(|item| self.split(torch, kinds, &item, access));
            let items = items.collect::<PyResult<Vec<_>>>()?;
            if !items.iter().all(|item| matches!(item, Slot::Constant(_))) {
                return Ok(Slot::List(items));
            }
        } else if torch.option_types.iter().any(|class| value.get_type().is(class)) {
            self.names_dtype |= value.get_type().is(&torch.option_types[0]);
            // Other objects' hashes may run users' code.
            value.hash().unwrap_or(0).hash(&mut self.signature);
        } else if value.is_instance(torch.generator_type.bind(value.py()))? {
            // A replay has a stand-in for only one.
            self.has_opaque |= self.generator.replace(value.clone().unbind()).is_some();
            return Ok(Slot::Generator);
        }
        Ok(Slot::Constant(value.clone().unbind()))
    }

    fn split_tensor(
        &mut self,
        kinds: &mut Kinds,
        tensor: &Bound<'_, PyAny>,
        access: Access,
    ) -> PyResult<Slot> {
        let address = tensor.as_ptr() as usize;
        if let Some(index) = self.seen.iter().position(|seen| seen.0 == address) {
            self.also_access(self.seen[index].1, access);
            index.hash(&mut self.signature);
            return Ok(Slot::Again(index));
        }
        let Some(parts) = kinds.take_apart(tensor)? else {
            self.has_opaque = true;
            return Ok(Slot::Constant(tensor.py().None()));
        };
        let (key, layout) = (key_of(&parts.storage), parts.layout);
        (&layout.shape, layout.kind.dtype_address).hash(&mut self.signature);
        let needs_grad = requires_grad(tensor)?;
        self.needs_grad |= needs_grad;
        // In the first op, which picks the plan, whatever needs gradients is a weight.
        let is_weight = needs_grad && self.is_opening;
        self.size += Bytes(if is_weight { 0 } else { layout.shape.bytes() });
        let known = self.operands.iter().position(|operand| operand.key == key);
        let operand = known.unwrap_or(self.operands.len());
        self.seen.push((address, operand));
        (operand, layout.offset, needs_grad).hash(&mut self.details);
        if known.is_some() {
            self.also_access(operand, access);
        } else {
            let (bytes, device) = (bytes_of(&parts.storage)?, layout.kind.device.tag);
            let access = if layout.covers(bytes) { access } else { access.min(Access::Write) };
            let (tensor, storage) = (tensor.clone().unbind(), parts.storage.unbind());
            let tensor = Source { tensor, storage, bytes, kind: layout.kind.clone() };
            self.operands.push(Operand { key, bytes: Bytes(bytes), device, access, tensor });
        }
        Ok(Slot::Tensor { operand, layout, needs_grad })
    }

    /// A storage that comes twice may be read through one argument and written through the other.
    fn also_access(&mut self, operand: usize, access: Access) {
        let known = &mut self.operands[operand].access;
        *known = Access::Write.min(access.max(*known));
    }
}

impl Template {
    /// The shapes of the tensor arguments, in order.
    pub fn shapes(&self) -> SmallVec<[&TensorShape; 4]> {
        type Shapes<'a> = SmallVec<[&'a TensorShape; 4]>;
        fn collect<'a>(slot: &'a Slot, distinct: &mut Shapes<'a>, all: &mut Shapes<'a>) {
            match slot {
                Slot::Tensor { layout, .. } => {
                    distinct.push(&layout.shape);
                    all.push(&layout.shape);
                }
                Slot::Again(index) => all.push(distinct[*index]),
                Slot::List(items) => items.iter().for_each(|item| collect(item, distinct, all)),
                Slot::Generator | Slot::Constant(_) => {}
            }
        }
        let (mut distinct, mut all) = Default::default();
        self.slots().for_each(|slot| collect(slot, &mut distinct, &mut all));
        all
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.positional.iter().chain(self.keywords.iter().map(|(_, slot)| slot))
    }

    /// Whether both [fill](Template::fill) alike.
    pub fn is_same(&self, py: Python<'_>, other: &Template) -> bool {
        let mut keywords = self.keywords.iter().zip(&other.keywords);
        are_same(py, &self.positional, &other.positional)
            && self.keywords.len() == other.keywords.len()
            && keywords.all(|((name, slot), (other_name, other_slot))| {
                is_same_constant(name.bind(py), other_name.bind(py)) && slot.is_same(py, other_slot)
            })
    }

    /// The arguments again, on `storages`. Call it [unseen](Bindings::unseen). Kernels that are
    /// made of other ops choose among them by `requires_grad`, so `is_compound` restores that too.
    pub fn fill<'py>(
        &self,
        py: Python<'py>,
        storages: &[&Bound<'py, PyAny>],
        generator: Option<&Bound<'py, PyAny>>,
        is_compound: bool,
    ) -> PyResult<(Bound<'py, PyTuple>, Bound<'py, PyDict>)> {
        let mut filler = Filler { py, storages, generator, is_compound, tensors: SmallVec::new() };
        let positional = self.positional.iter().map(|slot| filler.fill(slot));
        let args = PyTuple::new(py, positional.collect::<PyResult<SmallVec<[_; 8]>>>()?)?;
        let kwargs = PyDict::new(py);
        for (name, slot) in &self.keywords {
            kwargs.set_item(name, filler.fill(slot)?)?;
        }
        Ok((args, kwargs))
    }
}

impl Slot {
    fn is_same(&self, py: Python<'_>, other: &Slot) -> bool {
        match (self, other) {
            (
                Slot::Tensor { operand, layout, needs_grad },
                Slot::Tensor { operand: index, layout: other, needs_grad: needs },
            ) => (operand, layout, needs_grad) == (index, other, needs),
            (Slot::Again(index), Slot::Again(other)) => index == other,
            (Slot::List(items), Slot::List(others)) => are_same(py, items, others),
            (Slot::Generator, Slot::Generator) => true,
            (Slot::Constant(it), Slot::Constant(other)) => {
                is_same_constant(it.bind(py), other.bind(py))
            }
            _ => false,
        }
    }
}

fn are_same(py: Python<'_>, slots: &[Slot], others: &[Slot]) -> bool {
    slots.len() == others.len() && slots.iter().zip(others).all(|(it, other)| it.is_same(py, other))
}

/// Stricter than `==`, to which 1, 1.0 and `True` are one, and so are both zeros.
fn is_same_constant(value: &Bound<'_, PyAny>, other: &Bound<'_, PyAny>) -> bool {
    if value.is(other) {
        return true;
    } else if !value.get_type().is(other.get_type()) {
        return false;
    }
    if let (Ok(value), Ok(other)) = (value.cast_exact::<PyFloat>(), other.cast::<PyFloat>()) {
        return value.value().to_bits() == other.value().to_bits();
    }
    if let (Ok(items), Ok(others)) = (value.cast_exact::<PyList>(), other.cast::<PyList>()) {
        return items.len() == others.len()
            && items.iter().zip(others).all(|(item, other)| is_same_constant(&item, &other));
    }
    let is_option = |torch: &Bindings| torch.option_types.iter().any(|it| value.get_type().is(it));
    let is_simple = value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyString>()
        || bindings(value.py()).is_ok_and(is_option);
    is_simple && value.eq(other).unwrap_or(false)
}

struct Filler<'a, 'py> {
    py: Python<'py>,
    storages: &'a [&'a Bound<'py, PyAny>],
    generator: Option<&'a Bound<'py, PyAny>>,
    is_compound: bool,
    tensors: SmallVec<[Bound<'py, PyAny>; 4]>,
}

impl<'py> Filler<'_, 'py> {
    fn fill(&mut self, slot: &Slot) -> PyResult<Bound<'py, PyAny>> {
        match slot {
            Slot::Tensor { operand, layout, needs_grad } => {
                let tensor = layout.rebuild(self.storages[*operand])?;
                if *needs_grad && self.is_compound {
                    tensor.setattr(intern!(self.py, "requires_grad"), true)?;
                }
                self.tensors.push(tensor.clone());
                Ok(tensor)
            }
            Slot::Again(index) => Ok(self.tensors[*index].clone()),
            Slot::Generator => self.generator.into_bound_py_any(self.py),
            Slot::Constant(value) => Ok(value.bind(self.py).clone()),
            Slot::List(items) => {
                let items =
                    items.iter().map(|item| self.fill(item)).collect::<PyResult<Vec<_>>>()?;
                Ok(PyList::new(self.py, items)?.into_any())
            }
        }
    }
}
