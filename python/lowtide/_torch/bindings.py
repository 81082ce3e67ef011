"""The PyTorch functions that the Rust side calls. It looks up no name of its own."""

import _thread
import functools
import sys
from typing import Any

import torch

from lowtide import _native
from lowtide._compat import C, fallback, interrupts, selftest, table
from lowtide._errors import BudgetError, ReplayError
from lowtide._torch import (
    census,
    deferred,
    describe,
    devices,
    dynamo,
    fp8_kernels,
    heap_scan,
    modes,
    norms,
    python_code,
    rehearsal,
    storages,
    transfers,
)


def key_set(*names: str) -> Any:
    sets = (C.DispatchKeySet(getattr(C.DispatchKey, name)) for name in names)
    return functools.reduce(lambda first, second: first | second, sets)


class Bindings:
    """Mirrored by `Bindings` in the `lowtide-py` crate."""

    def __init__(self) -> None:
        self.tensor_type = torch.Tensor
        self.parameter_type = torch.nn.Parameter
        self.storage_type = torch.UntypedStorage
        self.generator_type = torch.Generator
        self.option_types = [torch.dtype, torch.layout, torch.device, torch.memory_format]
        # The self-test finds these.
        self.header_offset: int | None = None
        self.internals: int | None = None
        self.empty = torch.empty
        self.byte = torch.uint8
        self.reinterpret = C._dynamo.guards._reinterpret_tensor
        self.set_conj = C._set_conj
        self.set_neg = C._set_neg
        self.storage_address = storages.address_of

        self.included_keys = C._dispatch_tls_local_include_set
        self.excluded_keys = C._dispatch_tls_local_exclude_set
        self.force_keys = C._ForceDispatchKeyGuard
        self.lazy_bit_keys = key_set("Conjugate", "Negative", "ZeroTensor")
        # ADInplaceOrView stays on, because it is what makes `detach` share a version counter.
        usual = key_set("BackendSelect", "ADInplaceOrView")
        below_python = C._dispatch_keyset_full_after(C.DispatchKey.Python)
        skipped = C._dispatch_keyset_full() - below_python - self.lazy_bit_keys - usual
        skipped |= deferred.last_resort()
        self.below_autograd = functools.partial(C._ForceDispatchKeyGuard, usual, skipped)
        views = key_set("ADInplaceOrView")
        self.below_views = functools.partial(
            C._ForceDispatchKeyGuard, usual - views, skipped | views
        )
        self.no_torch_function = C.DisableTorchFunction
        self.has_function_mode = C._is_torch_function_mode_enabled
        self.dispatch_mode_count = C._len_torch_dispatch_stack
        self.is_tracing = modes.is_tracing
        self.no_dispatch = torch.Tensor.__torch_dispatch__
        self.set_eval_frame = C._dynamo.eval_frame.set_eval_frame

        self.is_grad_enabled = torch.is_grad_enabled
        self.is_inference_mode = torch.is_inference_mode_enabled
        # Forward-mode AD is off inside a custom Function's forward, and in inference mode.
        self.is_outside_function = C._is_fwd_grad_enabled
        self.top_hooks = C._autograd._top_saved_tensors_default_hooks
        self.stand_by, self.resume = modes.stand_by, modes.resume
        self.next_sequence = C._autograd._get_sequence_nr
        self.current_node = C._current_autograd_node
        self.graph_task = C._current_graph_task_id
        self.graph_task_retains = C._autograd._get_current_graph_task_keep_graph
        self.queue_callback = C._ImperativeEngine().queue_callback
        self.get_frame = sys._getframe
        self.fp32_precision = C._get_fp32_precision_getter
        self.is_deterministic = C._get_deterministic_algorithms
        self.is_cudnn_deterministic = C._get_cudnn_deterministic
        always, never = functools.partial(bool, True), functools.partial(bool, False)
        # MIOpen times its convolutions whatever the setting.
        self.searches_for_kernels = always if torch.version.hip else C._get_cudnn_benchmark
        self.has_mkldnn = C._get_mkldnn_enabled if torch.backends.mkldnn.is_available() else never

        self.is_autocast_caching = torch.is_autocast_cache_enabled
        self.set_autocast_caching = torch.set_autocast_cache_enabled
        self.python = python_code.Interpreter()
        self.tiles = deferred.Bindings(key_set("Python", "PythonTLSSnapshot"))
        self.offload = transfers.Bindings()
        self.is_refusal = devices.Device.is_refusal
        self.rehearsal, self.scramble = rehearsal.Rehearsal, rehearsal.scramble

        self.describe_op = describe.describe_op
        self.describe_tensor = describe.describe_tensor
        self.describe_code = describe.describe_code
        self.name_modules = describe.name_modules
        self.result_bytes = describe.result_bytes
        self.fills_its_result = describe.fills_its_result
        self.device_of = devices.find
        self.copy_storage = storages.copy
        self.device_checksum = storages.checksum
        self.join_checksums = storages.join_checksums
        self.open_page = storages.open_page
        self.close_page = storages.close_page
        self.key_for_fold = storages.key_for_fold
        self.checksum_product = storages.product_of(storages.FACTOR)
        self.checksum_item_bytes = storages.FACTOR.itemsize
        self.checksum_result_bytes = storages.RESULT_BYTES
        self.pack_booleans = storages.pack_booleans
        self.unpack_booleans = storages.unpack_booleans
        self.normalize = norms.normalize
        self.normalizes_exactly = norms.normalizes_exactly
        self.quantize_floats = fp8_kernels.quantize_storage
        self.restore_floats = fp8_kernels.restore_storage
        self.read_back = storages.read_back
        self.other_thread_count = _thread._count
        self.have_same_state = devices.have_same_state
        self.count_storage = heap_scan.count
        self.take_census = census.take
        self.budget_error = BudgetError
        self.replay_error = ReplayError


@functools.cache
def bind() -> bool:
    """Hands them over, unless this PyTorch fails the self-test."""
    if not fallback.works(table.ENGINE):
        return False
    try:
        bindings = Bindings()
        selftest.run(bindings)
        dynamo.hide(deferred.__name__, dynamo.__name__, interrupts.__name__, modes.__name__)
    except (AttributeError, RuntimeError, TypeError, selftest.Surprise) as error:
        fallback.give_up(table.ENGINE, error)
        return False
    _native.bind(bindings)
    _native.offload.recognise_storages(torch.UntypedStorage(64, device="cpu"))
    return True
