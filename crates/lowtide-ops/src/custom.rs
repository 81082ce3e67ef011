//! What is known of the code that a custom op or a custom Function runs, by its names.

use crate::rules::Schema;
use crate::tables::{self, OpSet};

/// Their ops serve the compiler, FSDP2 or the tape itself, and are no user's kernels.
const RESERVED: OpSet = OpSet("aten compiled higher_order lowtide fsdp streams debugprims");
/// A name with one of these in it belongs to a kernel that talks to other ranks.
const COMMUNICATION: OpSet = OpSet(
    "c10d nccl rccl shmem symm_mem allreduce all_reduce allgather all_gather reducescatter \
     reduce_scatter alltoall all_to_all broadcast barrier p2p deep_ep group_name process_group \
     world_size",
);
/// The same, where these are whole words.
const COMMUNICATION_WORDS: OpSet = OpSet("send isend recv irecv comm communicator mpi");
/// They keep no state that a call's results or the user could tell apart.
const LIBRARIES: OpSet = OpSet(
    "torch lowtide numpy ctypes math cmath operator functools typing typing_extensions einops packaging logging",
);
/// The modules whose code is a [`Code::Effect`].
const EFFECTS: OpSet = OpSet(
    "torch.distributed torch.serialization torch.utils.tensorboard torch.random torch.cuda.random numpy.random \
     numpy.lib._npyio_impl",
);
/// The standard library's C modules whose functions only compute.
const COMPUTING: OpSet = OpSet(
    "builtins math cmath _operator _functools itertools _abc _struct re _sre _contextvars gc",
);
/// These reach the outside, or state by a name that the code does not show.
const REACHING: OpSet =
    OpSet("print open input breakpoint exec eval setattr delattr globals vars locals");
/// These hand out a tensor's address.
const EXPOSING: OpSet = OpSet("data_ptr const_data_ptr numpy _to_dlpack _to_dlpack_versioned");
/// Classes whose instances never change, or not so that a call could tell.
const CONSTANT_CLASSES: OpSet = OpSet(
    "builtins.NoneType builtins.ellipsis builtins.bool builtins.int builtins.float \
     builtins.complex builtins.str builtins.bytes builtins.range builtins.frozenset \
     builtins.PyCapsule builtins.method_descriptor builtins.wrapper_descriptor \
     builtins.getset_descriptor builtins.member_descriptor enum.Enum re.Pattern logging.Logger \
     torch.dtype torch.device torch.layout torch.memory_format \
     torch.finfo torch.iinfo torch._ops.OperatorBase torch._ops.OpOverloadPacket \
     torch._ops._OpNamespace torch._C._CudaDeviceProperties numpy.ufunc numpy.generic \
     numpy.dtype numpy._ArrayFunctionDispatcher packaging.version.Version",
);
/// Classes whose instances are kernels, or libraries of them. Python does not report their calls.
const KERNEL_CLASSES: OpSet = OpSet("_ctypes.CFuncPtr ctypes.CDLL nanobind.nb_func");

fn package_of(module: &str) -> &str {
    module.split('.').next().unwrap_or(module)
}

fn communicates(name: &str) -> bool {
    let name = name.to_lowercase();
    COMMUNICATION.names().any(|part| name.contains(part))
        || name.split(['_', '.']).any(|word| COMMUNICATION_WORDS.contains(word))
}

/// Whether an op from outside ATen may be replayed once a call of it has been proven to repeat.
pub(crate) fn may_be_proven(schema: &Schema) -> bool {
    let arguments = schema.arguments.iter().map(|argument| &argument.name);
    !(RESERVED.contains(&schema.namespace)
        || tables::C10D.contains(&schema.namespace)
        || schema.trusted
        || [&schema.namespace, &schema.name]
            .into_iter()
            .chain(arguments)
            .any(|it| communicates(it)))
}

/// Whose a piece of Python code is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// Anybody's, so whatever it reads or writes has to be looked at.
    User,
    /// The standard library's, which is judged as its caller is.
    Standard,
    /// A known library's. It is passed over, but not the code that it calls.
    Library,
    /// Triton's. It and all that it calls amount to the launch of a kernel.
    Launcher,
    /// That of `torch.compile`, whose graphs are recorded in their own way.
    Compiler,
    /// A question about the process, whatever it calls for the answer.
    Query,
    /// It communicates, writes files or draws from a generator of its own.
    Effect,
}

impl Code {
    /// For the few functions that differ from the rest of their module.
    pub fn of_function(module: &str, name: &str) -> Option<Code> {
        const QUERIES: OpSet = OpSet("is_available is_initialized get_rank get_world_size");
        match (module, name) {
            ("logging", "_log" | "handle") | ("lowtide._engine.regions", "keep") => {
                Some(Code::Effect)
            }
            _ => (module.starts_with("torch.distributed") && QUERIES.contains(name))
                .then_some(Code::Query),
        }
    }

    /// `is_standard`: the module's package is part of the standard library.
    pub fn of(module: &str, is_standard: bool) -> Code {
        let is_in = |parents: &'static str| {
            let mut rests = OpSet(parents).names().filter_map(|it| module.strip_prefix(it));
            rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        match () {
            _ if is_in(EFFECTS.0) => Code::Effect,
            _ if is_in("torch._inductor torch._dynamo.convert_frame") => Code::Compiler,
            _ if is_in("triton") => Code::Launcher,
            _ if LIBRARIES.contains(package_of(module)) => Code::Library,
            _ if is_standard => Code::Standard,
            _ => Code::User,
        }
    }
}

/// What a call of a function that is written in C may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builtin {
    /// Nothing but what the dispatcher sees, or what shows in the objects that the caller names.
    Harmless,
    /// It may write to tensors through raw pointers.
    Kernel,
    /// Something that must not happen twice, or that may send the code another way next time.
    Effect,
}

impl Builtin {
    /// `module` defines the function, or the class whose method it is.
    pub fn of(module: &str, name: &str, is_standard: bool) -> Builtin {
        match package_of(module) {
            "torch" if module.contains("distributed") => Builtin::Effect,
            "torch" if matches!(name, "item" | "tolist") => Builtin::Effect,
            "torch" if EXPOSING.contains(name) => Builtin::Kernel,
            "torch" => Builtin::Harmless,
            "builtins" if REACHING.contains(name) => Builtin::Effect,
            "_ctypes" => Builtin::Kernel,
            package if COMPUTING.contains(package) => Builtin::Harmless,
            _ if is_standard || communicates(module) || communicates(name) => Builtin::Effect,
            _ => Builtin::Kernel,
        }
    }
}

/// What a class says about its instances, and about those of its subclasses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// They hold no state.
    Constant,
    /// They are kernels.
    Kernel,
    /// They hold no state, but for the attributes that users give them.
    Holder,
}

impl Class {
    /// `None` if the class is not known.
    pub fn of(module: &str, name: &str) -> Option<Class> {
        let qualified = format!("{module}.{name}");
        let is_constant = CONSTANT_CLASSES.contains(&qualified)
            || matches!(package_of(module), "triton" | "typing")
            || name.starts_with("pybind11_detail_function_record");
        match () {
            _ if KERNEL_CLASSES.contains(&qualified) => Some(Class::Kernel),
            _ if name == "CustomOpDef" && package_of(module) == "torch" => Some(Class::Holder),
            _ => is_constant.then_some(Class::Constant),
        }
    }
}

/// Whether an op, as in `aten.item.default`, hands a tensor's values to Python. The code around it
/// may then go another way at each call.
pub fn reads_values(op: &str) -> bool {
    let names = OpSet("item _local_scalar_dense is_nonzero equal allclose");
    op.split('.').nth(1).is_some_and(|name| names.contains(name))
}

/// Whether an op, as in `aten.add`, is one whose writes all pass through the dispatcher.
pub fn is_torchs(op: &str) -> bool {
    matches!(package_of(op), "aten" | "prim" | "profiler")
}

/// Whether a Triton kernel that uses this name adds in an order that varies.
pub fn is_atomic(name: &str) -> bool {
    name.starts_with("atomic_")
}

/// Sizes that give the same number are taken to run the same kernels. Small numbers are often
/// switches, and stand alone.
pub fn size_class(size: i64) -> i64 {
    const LARGEST_SWITCH: i64 = 8;
    match (-LARGEST_SWITCH..=LARGEST_SWITCH).contains(&size) {
        true => size,
        false => size.signum() * (LARGEST_SWITCH + i64::from(size.unsigned_abs().ilog2())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::Argument;

    #[test]
    fn ops_that_may_communicate_are_never_proven() {
        for (op, argument, expected) in [
            ("bitsandbytes::gemm_4bit", "blocksize", true),
            ("_activation::silu_and_mul", "group_size", true),
            ("mine::recommend", "x", true),
            ("_C_custom_ar::all_reduce", "x", false),
            ("mine::exchange", "group_name", false),
            ("mine::send_tokens", "x", false),
            ("_c10d_functional_autograd::wait", "x", false),
            ("aten::mm", "x", false),
        ] {
            let (namespace, name) = op.split_once("::").unwrap();
            let arguments = vec![Argument { name: argument.into(), mutable: false, is_out: false }];
            let (namespace, name) = (namespace.into(), name.into());
            let schema = Schema { namespace, name, arguments, ..Schema::default() };
            assert_eq!(may_be_proven(&schema), expected, "{op}");
        }
    }

    #[test]
    fn a_package_is_not_told_by_its_first_letters() {
        assert_eq!(Code::of("torch.nn.functional", false), Code::Library);
        assert_eq!(Code::of("torch.distributed.distributed_c10d", false), Code::Effect);
        assert_eq!(Code::of("triton.runtime.jit", false), Code::Launcher);
        assert_eq!(Code::of("torch_helpers", false), Code::User);
        assert_eq!(Code::of("triton_kernels.swiglu", false), Code::User);
    }

    #[test]
    fn an_extension_is_a_kernel_and_the_standard_library_is_not() {
        assert_eq!(Builtin::of("selective_scan_cuda", "fwd", false), Builtin::Kernel);
        assert_eq!(Builtin::of("my_kernels", "fused_allreduce", false), Builtin::Effect);
        assert_eq!(Builtin::of("_io", "write", true), Builtin::Effect);
        assert_eq!(Builtin::of("builtins", "print", true), Builtin::Effect);
        assert_eq!(Builtin::of("builtins", "len", true), Builtin::Harmless);
    }
}
