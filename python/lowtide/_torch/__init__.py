"""Everything that uses a private PyTorch name. `selftest` checks what these modules assume."""

from typing import Any

import torch

# PyTorch's stubs leave out, or mistype, many of its private names.
C: Any = torch._C
