"""Changes to PyTorch that several threads may need at once."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class SharedChanges:
    """Installs them for the first user, and undoes them after the last."""

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self._install, self._undo = install, contextlib.ExitStack()
        self._lock, self.users = threading.Lock(), 0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self.users == 0:
                with contextlib.ExitStack() as stack:
                    self._install(stack)
                    self._undo = stack.pop_all()
            self.users += 1
        try:
            yield
        finally:
            with self._lock:
                self.users -= 1
                if self.users == 0:
                    self._undo.close()
