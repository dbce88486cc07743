"""Changes to the whole process, which last for as long as any thread needs them.

Saving and restoring in each thread goes wrong once two overlap: the second saves the first one's
change, and restores it for good.
"""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

_INHERITED = object()

_lock = threading.RLock()
_users: dict[Hashable, int] = {}
_changes: dict[Hashable, AbstractContextManager[Any]] = {}


class Shared(ContextDecorator):
    """A re-entrant context: the first user enters `change()`, and the last one leaves it.

    Instances with one `key` stand for the same change.
    """

    def __init__(
        self, change: Callable[[], AbstractContextManager[Any]], key: Hashable = None
    ) -> None:
        self._change, self._key = change, key or change

    @property
    def is_active(self) -> bool:
        return self._key in _users

    def __enter__(self) -> None:
        with _lock:
            if users := _users.get(key := self._key, 0):
                _users[key] = users + 1
            else:
                change = self._change()
                change.__enter__()
                _changes[key], _users[key] = change, 1

    def __exit__(self, *error: object) -> None:
        with _lock:
            if (users := _users.pop(key := self._key)) > 1:
                _users[key] = users - 1
            else:
                _changes.pop(key).__exit__(None, None, None)


class _Setting:
    """`owner.name` is `value` within the context, and `original` is what that hides."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value
        self.original = getattr(owner, name)

    def __enter__(self) -> None:
        self.original = getattr(self._owner, self._name)
        self._own = vars(self._owner).get(self._name, _INHERITED)
        setattr(self._owner, self._name, self._value)

    def __exit__(self, *error: object) -> None:
        if self._own is _INHERITED:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)


class Redirect(Shared):
    """`owner.name` is `replacement`, which calls `original`. An attribute has one at a time."""

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self._setting = setting = _Setting(owner, name, replacement)
        super().__init__(lambda: setting, (id(owner), name))

    @property
    def original(self) -> Any:
        return self._setting.original


class ThreadMode(TorchDispatchMode):
    """A dispatch mode without torch's flags for the whole process, which it saves and restores."""

    def __enter__(self) -> Any:
        _push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        _pop_mode()
