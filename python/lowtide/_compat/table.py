"""Every private PyTorch name that lowtide uses, and every attribute that it patches, by feature.

`patches` installs and undoes from this table, and `fallback` checks it before a feature is used.
The tests hold it against the source, against the support page, and against what each test leaves.

A name is `module:attribute.attribute`, and the module is `torch` if it is left out.
"""

import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Patch:
    target: str
    # A function in lowtide that is given the target and returns its replacement. That has to pass
    # on the calls of any thread that is not using the feature.
    wrapper: str
    # Finishes the sentence "It is wrapped to ...".
    purpose: str


@dataclass(frozen=True, eq=False)
class Feature:
    title: str
    # Separated by white space.
    names: str = ""
    # The same, for those that only some releases have. The code asks before it uses one.
    newer_names: str = ""
    patches: tuple[Patch, ...] = ()

    @property
    def is_read_by_dynamo(self) -> bool:
        """As it is imported, Dynamo notes the constructor, and has to find PyTorch's own."""
        return any(patch.target == _CONSTRUCTOR for patch in self.patches)

    def first_missing(self) -> str | None:
        for name in (*self.names.split(), *(patch.target for patch in self.patches)):
            try:
                getattr(*owner_of(name))
            except (AttributeError, ImportError):
                return dotted(name)
        return None


def owner_of(name: str) -> tuple[Any, str]:
    """The module or class that has a name, and the attribute under which it does."""
    module, _, path = name.rpartition(":")
    owner, _, attribute = path.rpartition(".")
    return pkgutil.resolve_name(f"{module or 'torch'}:{owner}"), attribute


def dotted(name: str) -> str:
    return name.replace(":", ".") if ":" in name else f"torch.{name}"


def _patches(wrapper: str, purpose: str, *targets: str) -> tuple[Patch, ...]:
    return tuple(Patch(target, wrapper, purpose) for target in targets)


def _for_a_mode() -> Patch:
    return Patch(_CONSTRUCTOR, "_torch.modes:constructing_unseen", "let subclasses be made")


_CONSTRUCTOR = "Tensor.__new__"
_NEW_CONTEXT = "autograd.function.BackwardCFunction.__init__"
_BACKWARD = "autograd._engine_run_backward"
_LEAVE_RECORD = "autograd.profiler.record_function.__exit__"
_BEFORE_UPDATE = "torch.optim.optimizer:_global_optimizer_pre_hooks"
_AFTER_UPDATE = "torch.optim.optimizer:_global_optimizer_post_hooks"
_AS_GPU = "pass the meta device off as a GPU"
_STANCE = "torch._dynamo.eval_frame:_stance"
_FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"

ENGINE = Feature(
    "budgets and checkpoints",
    names="""
        _C.DisableTorchFunction _C.DispatchKey.CompositeImplicitAutograd _C.DispatchKey.Python
        _C.DispatchKeySet _C.StorageBase.data_ptr _C.TensorBase _C._DisableTorchDispatch
        _C._ForceDispatchKeyGuard _C._FunctionBase._sequence_nr _C._FunctionBase.saved_tensors
        _C._FunctionBase._raw_saved_tensors _C.DispatchKey.BackendSelect
        _C.DispatchKey.PythonTLSSnapshot autograd.Function._backward_cls._autograd_function_id
        _C._ImperativeEngine _C._SchemaInfo _C._TorchDispatchModeKey _C._VariableFunctions _C._nn
        _C._autograd.SavedTensor.data _C._autograd._get_current_graph_task_keep_graph
        _C._autograd._get_sequence_nr _C._autograd._pop_saved_tensors_default_hooks
        _C._autograd._push_saved_tensors_default_hooks _C._autograd._saved_tensors_hooks_is_enabled
        _C._autograd._top_saved_tensors_default_hooks _C._current_autograd_node
        _C._current_graph_task_id _C._dispatch_has_kernel _C._dispatch_has_kernel_for_dispatch_key
        _C._dispatch_keys _C._dispatch_keyset_full _C._dispatch_keyset_full_after
        _C._dispatch_tls_local_exclude_set _C._dispatch_tls_local_include_set
        _C._dynamo.eval_frame._FrameAction _C._dynamo.eval_frame._FrameExecStrategy
        _C._dynamo.eval_frame.set_code_exec_strategy _C._dynamo.eval_frame.set_eval_frame
        _C._dynamo.guards._reinterpret_tensor
        _C._get_cudnn_benchmark _C._get_cudnn_deterministic _C._get_deterministic_algorithms
        _C._get_deterministic_algorithms_warn_only _C._get_dispatch_mode _C._get_dispatch_stack_at
        _C._get_fp32_precision_getter _C._get_mkldnn_enabled _C._has_storage _C._is_fwd_grad_enabled
        _C._is_torch_function_mode_enabled _C._len_torch_dispatch_stack _C._set_conj
        _C._disabled_torch_function_impl _C._dispatch_key_parse _C._set_default_dtype
        _C._set_deterministic_algorithms _C._set_fp32_precision_setter
        _C._set_grad_enabled _C._set_neg _int_mm _ops.OpOverload
        _C._construct_storage_from_data_pointer default_generator._cdata Tensor._base
        Tensor._is_zerotensor Tensor._version Tensor._post_accumulate_grad_hooks
        nn.Module._wrapped_call_impl
        ops.aten.add.Tensor._op ops.aten.add.Tensor._op_dk ops.aten.add.Tensor._schema
        utils._python_dispatch.TorchDispatchMode utils._python_dispatch._pop_mode
        utils._python_dispatch._push_mode utils._pytree.tree_leaves utils._pytree.tree_map
    """,
    patches=(
        Patch(_BACKWARD, "_engine.backward:without_mode", "follow each backward"),
        _for_a_mode(),
        Patch(_NEW_CONTEXT, "_engine.kernels:announcing", "see each call of a custom Function"),
        Patch(
            "autograd.function.FunctionCtx.save_for_backward",
            "_engine.functions:remembering_originals",
            "give a custom Function the very objects that it saved",
        ),
        Patch(
            "_C._autograd._saved_tensors_hooks_disable",
            "_engine.hooks:lifting",
            "make way for `torch.func`",
        ),
        Patch(
            "_C._autograd._saved_tensors_hooks_enable",
            "_engine.hooks:lowering",
            "make way for `torch.func`",
        ),
        Patch(
            "_C._autograd.SavedTensor.register_hooks",
            "_engine.hooks:handing_over",
            "hand a saved tensor over to your hooks",
        ),
        *_patches(
            "_engine.pointers:exposing",
            "keep what may be written through a raw pointer",
            *(f"Tensor.{it}" for it in ("data_ptr", "numpy", "apply_", "map_", "__dlpack__")),
            "UntypedStorage.data_ptr",
        ),
        Patch(
            _BEFORE_UPDATE,
            "_engine.optimizers:settling",
            "settle checksums before an update",
        ),
    ),
)

UPDATE = Feature(
    "an optimizer's step",
    patches=(
        Patch(_BEFORE_UPDATE, "_engine.optimizers:announcing", "make room before an update"),
        Patch(_LEAVE_RECORD, "_engine.optimizers:ending", "see where an update ends"),
    ),
)

SHORT_LISTS = Feature(
    "a foreach optimizer's step",
    patches=(
        Patch(
            "optim.Optimizer._group_tensors_by_device_and_dtype",
            "_engine.optimizers:shortening",
            "keep its temporaries small",
        ),
    ),
)

OFFLOAD = Feature(
    "offloading",
    names="_C._storage_Use_Count Tensor._use_count UntypedStorage._cdata cuda._lazy_call",
)

ATTACH = Feature(
    "Budget.attach and lowtide run",
    names="_C._are_functorch_transforms_active _C._is_tracing nn.Module._compiled_call_impl",
    patches=(
        Patch("nn.Module.__call__", "_engine.steps:observing", "see where a step begins"),
        Patch(
            _LEAVE_RECORD,
            "_engine.failures:explaining",
            "explain an optimizer's running out of memory",
        ),
    ),
)

TILING = Feature(
    "tiling",
    names="""
        _C._ExcludeDispatchKeyGuard _C._set_storage_data_ptr_access_error_msg
        Tensor._make_wrapper_subclass
    """,
    patches=(
        *_patches(
            "_torch.deferred:given_whole",
            "make a deferred argument whole",
            "_C.ScriptFunction.__call__",
            "_C.ScriptMethod.__call__",
        ),
        Patch(
            "torch._dynamo.variables.builder:VariableBuilder.__call__",
            "_torch.deferred:traced_whole",
            "make a deferred argument whole",
        ),
    ),
)

COMPILE = Feature(
    "torch.compile",
    patches=(
        Patch(
            "torch._inductor.output_code:CompiledFxGraph.__call__",
            "_engine.compiled:as_one_op",
            "record a compiled graph as one op",
        ),
    ),
)

FSDP = Feature(
    "FSDP2",
    patches=(
        Patch(
            f"{_FSDP_GROUP}.pre_forward",
            "_engine.parallel:entering",
            "keep recomputation within one unit",
        ),
        Patch(
            f"{_FSDP_GROUP}.post_forward",
            "_engine.parallel:leaving",
            "keep recomputation within one unit",
        ),
        Patch(
            f"{_FSDP_GROUP}.unshard",
            "_engine.parallel:gathering",
            "tell all-gathers from weight updates",
        ),
    ),
)

CHUNKED = Feature(
    "the check of chunked",
    names="""
        _C.DisableTorchFunction _C._TorchDispatchModeKey _C._dynamo.eval_frame.set_eval_frame
        _C._get_dispatch_mode _C._get_dispatch_stack_at _C._has_storage
        _C._len_torch_dispatch_stack nn.modules.batchnorm._BatchNorm
    """,
    patches=(
        Patch("nn.Module.__call__", "_chunked.trial:observing", "put modules back as they were"),
        Patch(_STANCE, "_chunked.trial:EagerStance", "run compiled code eagerly"),
        _for_a_mode(),
    ),
)

CHUNKED_FSDP = Feature(
    "chunked under FSDP2",
    patches=(
        Patch(f"{_FSDP_GROUP}.pre_forward", "_chunked.ranks:comparing", "compare ranks' chunks"),
    ),
)

CUDA = Feature(
    "CUDA",
    names="""
        _C._accelerator_setAllocatorSettings cuda.memory._snapshot
        _C._cuda_getCurrentStream _C._cuda_isCurrentStreamCapturing _C._cuda_isHistoryEnabled
        _C._cuda_attach_out_of_memory_observer _C._cuda_memoryStats
        _C._cuda_tunableop_enable _C._cuda_tunableop_is_enabled cuda._sleep
    """,
    newer_names="""
        _C._accelerator_getAllocatorSettings _C._cuda_getCublasLtWorkspaceSize
        _C._cuda_getCublasWorkspaceSize
    """,
)

MPS = Feature("MPS", names="_C._mps_get_default_generator", newer_names="_C._accelerator_getStream")

PROFILE = Feature(
    "profile",
    names="""
        _C._functions.AccumulateGrad autograd.graph._engine_run_backward cuda._lazy_call
        cuda.memory._record_memory_history cuda.memory._snapshot nn.Module._call_impl
    """,
    patches=(Patch(_AFTER_UPDATE, "_profile.tap:naming_state", "name optimizer state"),),
)

UNHOOKED_PROFILE = Feature(
    "profile, where there are no hooks",
    patches=(
        Patch(_BACKWARD, "_profile.fallback_mode:without_mode", "count gradients"),
        _for_a_mode(),
    ),
)

ESTIMATE = Feature(
    "estimate",
    names="""
        _C.DispatchKey.AutocastIPU _C.DispatchKey.Meta _C._ExcludeDispatchKeyGuard
        _C._IncludeDispatchKeyGuard _C._SetExcludeDispatchKeyGuard
        _C._dispatch_get_registrations_for_dispatch_key torch.fx.experimental:_config
        utils._pytree.tree_flatten utils._pytree.tree_unflatten
    """,
    patches=(
        Patch(_BACKWARD, "_estimate.pretence:ending_backward", "see where a backward ends"),
        *(
            Patch(target, f"_estimate.threads:{wrapper}", "follow work into other threads")
            for target, wrapper in (
                ("threading:Thread.start", "starting"),
                ("concurrent.futures:ThreadPoolExecutor.submit", "submitting"),
                ("nn.Module.__call__", "noticing"),
                (_BACKWARD, "noticing"),
            )
        ),
        Patch("lowtide:Budget._begin", "_estimate.pretence:noting_limit", "read a budget's limit"),
        _for_a_mode(),
        Patch(_AFTER_UPDATE, "_estimate.pretence:naming_state", "name optimizer state"),
        Patch("Tensor.data_ptr", "_estimate.pretence:exposing", "see what a budget would keep"),
        Patch("Tensor.__format__", "_estimate.pretence:formatting", "print a loss with no value"),
        Patch(
            "__future__.get_swap_module_params_on_conversion",
            "_estimate.pretence:swapping",
            "keep shared weights tied in `Module.to`",
        ),
        Patch(_STANCE, "_estimate.pretence:EagerStance", "run compiled code eagerly"),
        Patch(
            "torch._dynamo.eval_frame:_callback_from_stance",
            "_estimate.pretence:noting_compiled",
            "see that some code is compiled",
        ),
        *(
            Patch(target, f"_estimate.pretence:{wrapper}", _AS_GPU)
            for target, wrapper in (
                ("autocast.__init__", "taking_meta"),
                ("is_autocast_enabled", "taking_meta"),
                ("get_autocast_dtype", "taking_meta"),
                ("amp.is_autocast_available", "taking_meta"),
                ("clear_autocast_cache", "clearing_casts"),
                ("cuda.amp.common.amp_definitely_not_available", "no"),
                ("cuda.is_bf16_supported", "yes"),
                ("cuda.synchronize", "not_waiting"),
                ("torch.utils.checkpoint:_infer_device_type", "naming_cuda"),
                *(
                    (f"{module}:_get_{kind}_kernels_supported_devices", "listing_meta")
                    for module in ("torch.utils._foreach_utils", "torch.optim.optimizer")
                    for kind in ("foreach", "fused")
                ),
            )
        ),
    ),
)


def _for_trainers(module: str, purpose: str, wrappers: dict[str, str]) -> Feature:
    patches = (Patch(f"{module}:{at}", f"_estimate.{it}", purpose) for at, it in wrappers.items())
    return Feature(f"estimate, with `{module}`", patches=tuple(patches))


# One for each module, which is patched only if the program imports it.
ESTIMATE_TRAINERS = (
    _for_trainers("accelerate.state", _AS_GPU, {"PartialState.default_device": "trainers:on_meta"}),
    _for_trainers("accelerate.accelerator", _AS_GPU, {"is_bf16_available": "pretence:yes"}),
    _for_trainers(
        "transformers.training_args",
        _AS_GPU,
        {
            "TrainingArguments.device": "trainers:on_meta",
            "TrainingArguments.n_gpu": "trainers:one_gpu",
            "is_torch_bf16_gpu_available": "pretence:yes",
            "is_torch_tf32_available": "pretence:yes",
        },
    ),
    _for_trainers(
        "transformers.modeling_utils",
        "load no Hub kernels, which need a real device",
        {"kernelize": "pretence:nothing"},
    ),
    _for_trainers(
        "transformers.cache_utils",
        "see which activations a cache holds",
        {"Cache.update": "pretence:holding"},
    ),
    _for_trainers(
        "transformers.trainer",
        "write no checkpoint of weights that have no values",
        {"Trainer._save_checkpoint": "pretence:nothing", "Trainer.save_model": "pretence:nothing"},
    ),
)

AUDIT = Feature(
    "audit",
    names="""
        _decomp.decomposition_table _dynamo.eval_frame.innermost_backend
        _dynamo.eval_frame.innermost_fn torch._inductor.config:triton.cudagraphs
        _C._DisableAutocast _ops.OpOverloadPacket nn.Module._call_impl
        torch.utils.checkpoint:_CachingTorchDispatchMode
        torch.utils.checkpoint:_StopRecomputationError
        utils._python_dispatch._disable_current_modes
        utils._python_dispatch._get_current_dispatch_mode
    """,
    patches=(
        Patch(_NEW_CONTEXT, "_audit.functions:announcing", "see each call of a custom Function"),
        *(
            Patch(
                f"torch.utils.checkpoint:{target}",
                f"_audit.regions:{wrapper}",
                "compare a checkpoint's runs",
            )
            for target, wrapper in (
                ("_checkpoint_hook.__init__", "following_first_run"),
                ("_recomputation_hook.__init__", "following_replay"),
                ("CheckpointFunction.backward", "explaining"),
            )
        ),
        *(
            Patch(
                target, f"_audit.compiled:{wrapper}", "compare a compiled graph with its eager run"
            )
            for target, wrapper in (
                ("torch._dynamo.output_graph:OutputGraph.call_user_compiler", "remembering"),
                ("torch._dynamo.eval_frame:_callback_from_stance", "announcing"),
            )
        ),
        Patch(_AFTER_UPDATE, "_audit.mode:counting_updates", "count steps"),
        _for_a_mode(),
    ),
)

FP8 = Feature(
    "fp8",
    names="""
        _C._disabled_torch_function_impl _C._will_engine_execute_node _scaled_mm
        Tensor._make_wrapper_subclass torch._subclasses.fake_tensor:FakeTensor
        _C.DisableTorchFunctionSubclass _foreach_copy_ _foreach_reciprocal
        utils._pytree.tree_map_only
    """,
)

FEATURES = [it for it in list(globals().values()) if isinstance(it, Feature)]
