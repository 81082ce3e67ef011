"""FP8 training that takes any shape and saves memory. Unlike the rest of lowtide, it is lossy."""

from collections.abc import Callable

from torch import nn

from lowtide import _native
from lowtide._compat import fallback, table
from lowtide._torch import fp8_layers

__all__ = ["convert"]


def convert(
    model: nn.Module,
    *,
    recipe: str = "tensorwise",
    only: Callable[[str, nn.Linear], bool] | None = None,
    store_frozen: bool = False,
) -> _native.fp8.Conversion:
    """Makes the linear layers of `model` multiply in FP8, and save their inputs as FP8.

    The model is changed in place. Its parameters, hooks and state dict keys stay as they are.
    Convert before compiling the model, or wrapping it in DDP or FSDP.

    Args:
        model: Any module, or a single `nn.Linear`.
        recipe: ``"tensorwise"`` has one scale for each tensor, and E5M2 gradients. ``"rowwise"``
            has one for each row, is E4M3 throughout, and is more accurate.
        only: Picks layers, given each `nn.Linear` and its name. By default, those with at least 64
            input and output features are converted.
        store_frozen: Also replace each frozen weight by its FP8 form, for good. Gradients still
            flow through the layer.

    Returns:
        A printable summary of what was converted, what was skipped and why.

    Raises:
        ValueError: The recipe is unknown, or a layer is FP8 already. The model is unchanged.
    """
    _require(isinstance(model, nn.Module), "model", model, "a torch.nn.Module", "pipe.transformer")
    _require(isinstance(recipe, str), "recipe", recipe, "text", '"rowwise"')
    _require(only is None or callable(only), "only", only, "a function", "lambda name, layer: True")
    fallback.require(table.FP8)
    scheme = _native.fp8.Scheme(recipe, False)
    layers = fp8_layers.describe(model, only)
    summary = _native.fp8.select(layers, fp8_layers.storages(model), scheme, bool(store_frozen))
    for name in summary.converted:
        fp8_layers.convert(model.get_submodule(name), recipe)
    for name in summary.stored:
        fp8_layers.store_weight(model.get_submodule(name))
    return summary


def _require(holds: bool, name: str, value: object, expected: str, example: str) -> None:
    if not holds:
        raise TypeError(
            f"{name} must be {expected}, not {type(value).__name__}\n"
            f"help: write something like {name}={example}"
        )
