"""Replacing one of torch's attributes for as long as any thread needs it."""

import threading
from typing import Any

_INHERITED = object()


class Redirect:
    """A re-entrant context in which `owner.name` is `replacement`; `original` is what it hides."""

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._lock, self._users = threading.Lock(), 0
        self.original = getattr(owner, name)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self.original = getattr(self._owner, self._name)
                self._own = vars(self._owner).get(self._name, _INHERITED)
                setattr(self._owner, self._name, self._replacement)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
            if self._own is _INHERITED:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._own)
