//! One call of an op as plain data, which can be altered and run again.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use lowtide_ops::{AuditRule, Role};
use rustc_hash::FxHasher;

use super::Live;
use crate::words::list;
use crate::{Array, Dtype, Spec, Tensor, Unchecked};

/// An argument.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Arg {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// The call's operand with this index.
    Tensor(usize),
    List(Vec<Arg>),
    Dtype(Dtype),
    Device(Arc<str>),
    /// Anything else: an index that the [`Lab`] understands, and how Python would write it.
    Other(usize, Arc<str>),
}

impl Arg {
    /// As Python source, with `tensor` naming the operands.
    pub(crate) fn source(&self, tensor: &impl Fn(usize) -> String) -> String {
        match self {
            Arg::None => "None".into(),
            Arg::Bool(value) => if *value { "True" } else { "False" }.into(),
            Arg::Int(value) => value.to_string(),
            Arg::Float(value) if value.is_finite() => format!("{value:?}"),
            Arg::Float(value) => format!("float(\"{value}\")"),
            Arg::Tensor(index) => tensor(*index),
            Arg::List(items) => format!("[{}]", list(items.iter().map(|it| it.source(tensor)))),
            Arg::Dtype(dtype) => format!("torch.{}", dtype.name()),
            Arg::Device(name) => format!("torch.device(\"{name}\")"),
            Arg::Other(_, source) => source.to_string(),
        }
    }

    /// A copy with `change` applied to everything that is not a list.
    pub(crate) fn map(&self, change: &impl Fn(&Arg) -> Option<Arg>) -> Arg {
        match self {
            Arg::List(items) => Arg::List(items.iter().map(|item| item.map(change)).collect()),
            leaf => change(leaf).unwrap_or_else(|| leaf.clone()),
        }
    }

    pub(crate) fn any(&self, test: &impl Fn(&Arg) -> bool) -> bool {
        match self {
            Arg::List(items) => items.iter().any(|item| item.any(test)),
            leaf => test(leaf),
        }
    }

    /// Floats are left out: a learning rate changes every step, and picks no other code path.
    fn hash_path(&self, state: &mut impl Hasher) {
        match self {
            Arg::Bool(value) => value.hash(state),
            Arg::Int(value) => value.hash(state),
            Arg::List(items) => items.iter().for_each(|item| item.hash_path(state)),
            Arg::Dtype(dtype) => dtype.hash(state),
            Arg::Other(_, source) => source.hash(state),
            other => std::mem::discriminant(other).hash(state),
        }
    }
}

/// An op and its arguments, without the operands' values.
#[derive(Clone, Debug)]
pub struct Call {
    /// What is known about the op.
    pub rule: Arc<AuditRule>,
    /// Each with the index of its parameter in the schema.
    pub args: Vec<(usize, Arg)>,
    /// How many of them were passed by position.
    pub positional: usize,
    /// The operands that the op writes to.
    pub written: Vec<usize>,
    /// On the host, PyTorch's decomposition runs in place of the op's kernel.
    pub is_decomposed: bool,
}

impl Call {
    /// The argument for the parameter called `name`, if it was given.
    pub fn arg(&self, name: &str) -> Option<&Arg> {
        let mut args = self.args.iter();
        args.find(|(parameter, _)| self.rule.parameters[*parameter] == name).map(|(_, arg)| arg)
    }

    /// Why the call cannot be checked, if it cannot. `has_opaque`: some operand cannot be read.
    pub fn obstacle(&self, is_compiled: bool, has_opaque: bool) -> Option<Unchecked> {
        match self.rule.role {
            _ if is_compiled => Some(Unchecked::Compiled),
            _ if self.draws() => Some(Unchecked::Random),
            Role::Computes if !has_opaque => None,
            _ => Some(Unchecked::NoReference),
        }
    }

    /// Whether this call draws random numbers. Attention and RNN kernels do only with dropout.
    pub(crate) fn draws(&self) -> bool {
        let dropout = ["dropout_p", "dropout"].into_iter().find(|name| self.rule.takes(name));
        let is_on = |name| self.arg(name).is_some_and(|it| *it != Arg::Float(0.0));
        self.rule.is_random && dropout.is_none_or(is_on)
    }

    /// Whether the op may return anything for this fresh result: it is a workspace or a free
    /// choice, or the op was told not to compute it.
    pub(crate) fn leaves_open(&self, result: usize) -> bool {
        !self.rule.defines(result)
            || matches!(self.arg("output_mask"), Some(Arg::List(mask))
                if mask.get(result) == Some(&Arg::Bool(false)))
    }

    /// Whether the output with this index, of `total`, is a fresh result with no defined value.
    pub fn is_scratch(&self, output: usize, total: usize) -> bool {
        output < total - self.written.len() && self.leaves_open(output)
    }

    /// Leaves out of `outputs` those that cannot be compared with a reference.
    pub fn defined<T: Tensor>(&self, mut outputs: Live<T>) -> Live<T> {
        let total = outputs.len();
        for (index, output) in outputs.iter_mut().enumerate() {
            // Devices differ in which side results they leave empty.
            output.take_if(|it| {
                self.is_scratch(index, total) || (index > 0 && it.spec().elements() == 0)
            });
        }
        outputs
    }

    /// Equal for calls that take the same path through a kernel.
    pub(crate) fn signature(&self, operands: &[impl Tensor]) -> u64 {
        let mut state = FxHasher::default();
        self.rule.op.hash(&mut state);
        self.args.iter().for_each(|(_, arg)| arg.hash_path(&mut state));
        for spec in operands.iter().map(Tensor::spec) {
            (spec.dtype, &spec.sizes, &spec.strides, &spec.device).hash(&mut state);
        }
        state.finish()
    }

    /// Equal for calls that take the same path through a derivative formula. Here an exponent or
    /// the order of a norm does matter.
    pub(crate) fn formula_signature(&self, operands: &[impl Tensor], tracked: &[usize]) -> u64 {
        let mut state = FxHasher::default();
        (self.signature(operands), tracked).hash(&mut state);
        for (_, arg) in &self.args {
            if let Arg::Float(value) = arg {
                value.to_bits().hash(&mut state);
            }
        }
        state.finish()
    }

    /// The call with `arg` for a parameter, whether or not it had one.
    pub(crate) fn with(mut self, parameter: usize, arg: Arg) -> Call {
        match self.args.iter_mut().find(|(own, _)| *own == parameter) {
            Some((_, old)) => *old = arg,
            None => self.args.push((parameter, arg)),
        }
        self
    }

    /// The name of the parameter that takes an operand, as in `indices` or `tensors[2]`.
    pub(crate) fn operand_name(&self, operand: usize) -> String {
        let is_it = |arg: &Arg| *arg == Arg::Tensor(operand);
        let named = self.args.iter().find_map(|(parameter, arg)| {
            let name = &self.rule.parameters[*parameter];
            match arg {
                Arg::List(items) => items.iter().position(is_it).map(|at| format!("{name}[{at}]")),
                _ => is_it(arg).then(|| name.clone()),
            }
        });
        named.unwrap_or_default()
    }

    pub(crate) fn map(&self, change: impl Fn(&Arg) -> Option<Arg>) -> Call {
        let args = self.args.iter().map(|(parameter, arg)| (*parameter, arg.map(&change)));
        Call { args: args.collect(), ..self.clone() }
    }

    /// Spells out the dtype of a factory such as `arange`, so that the reference can widen it.
    pub fn with_result_dtype<'a>(
        &self,
        mut operands: impl Iterator<Item = &'a Spec>,
        mut outputs: impl Iterator<Item = &'a Spec>,
    ) -> Call {
        let mut call = self.clone();
        let parameter = self.rule.parameters.iter().position(|name| name == "dtype");
        if let (Some(parameter), Some(output)) = (parameter, outputs.next())
            && self.rule.takes("layout")
            && !operands.any(|operand| operand.dtype.rounds())
        {
            call.args.retain(|(own, _)| *own != parameter);
            call.args.push((parameter, Arg::Dtype(output.dtype)));
        }
        call
    }

    /// The call as the reference makes it: in double precision, on the host.
    pub fn for_reference(&self) -> Call {
        let mut call = self.on_host().map(|arg| match arg {
            Arg::Dtype(dtype) => Some(Arg::Dtype(dtype.widened())),
            _ => None,
        });
        for (parameter, arg) in &mut call.args {
            if self.rule.parameters[*parameter] == "half_to_float" {
                *arg = Arg::Bool(false);
            }
        }
        call
    }

    /// The call with every device replaced by the host.
    pub fn on_host(&self) -> Call {
        self.map(|arg| matches!(arg, Arg::Device(_)).then(|| Arg::Device("cpu".into())))
    }
}

/// A call with its operands as they were before it ran.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Case {
    pub call: Call,
    pub operands: Vec<Array>,
}

impl Case {
    /// Its number of elements.
    pub(crate) fn largest_operand(&self) -> usize {
        self.operands.iter().map(|it| it.spec().elements()).max().unwrap_or(0)
    }

    /// The same case, for the op's decomposition.
    pub(crate) fn decomposed(&self) -> Case {
        let call = Call { is_decomposed: true, ..self.call.clone() };
        Case { call, operands: self.operands.clone() }
    }
}

/// The tensors that an op returned, then those that it wrote to. `None` where there is no tensor,
/// or where a returned one is among the written.
pub type Outputs = Vec<Option<Array>>;

/// Where and how to run a [`Case`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Venue {
    /// On the host, contiguous and in double precision.
    Reference,
    /// On the host, contiguous and in the operands' own dtypes.
    Host,
    /// As the user's step did.
    Device,
    /// The same, with fresh allocations full of NaNs.
    DirtyDevice,
}

/// Runs ops.
pub trait Lab {
    /// What stops an investigation, such as an interrupt.
    type Error;

    /// Runs `case` on copies of its operands. `None` if the op refuses them.
    fn run(&mut self, case: &Case, venue: Venue) -> Result<Option<Outputs>, Self::Error>;
}
