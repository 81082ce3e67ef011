"""The exceptions that lowtide raises. Their messages are written by the `lowtide-text` crate."""

import torch


class BudgetError(torch.OutOfMemoryError):
    """The step cannot be made to fit its budget.

    Attributes:
        floor_bytes: The least limit of the same kind, total or extra, that could work.
        floor_is_lower_bound: Part of the step was not measured, so it may need more than that.
    """

    __module__ = "lowtide"

    def __init__(self, message: str, floor_bytes: int = 0, floor_is_lower_bound: bool = True):
        super().__init__(message)
        self.floor_bytes = floor_bytes
        self.floor_is_lower_bound = floor_is_lower_bound


class ReplayError(RuntimeError):
    """A recomputed tensor did not, or would not, equal the original."""

    __module__ = "lowtide"
