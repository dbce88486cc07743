"""The options in parameter groups: each is honoured or refused, whenever it is set."""

import functools
import inspect
from numbers import Real
from typing import Any

import torch

from lrsfn.arguments import NON_NEGATIVE, Allowed
from lrsfn.optim.parts import Options
from lrsfn.optim.weights import rate

PER_GROUP = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE}

# The values that ask for what a step does anyway. For any other option those are None, False and 0.
_AS_WE_DO = {"max_iter": 1, "decoupled_weight_decay": True}


class GroupChecks:
    """For an optimizer that has the `shared` options, among the optimizers of the class `family`.

    A key that is no optimizer's option belongs to a scheduler or a trainer, and passes.
    """

    def __init__(self, name: str, shared: dict[str, Allowed], family: type) -> None:
        self._name, self.shared = name, shared
        self._foreign = _options_of(family) - {*shared, *PER_GROUP}
        self._passed: list[Any] | None = None

    def check(self, groups: list[Options]) -> None:
        for group in groups:
            for name, allowed in PER_GROUP.items():
                value = group[name]
                is_scheduled = isinstance(value, float) or (
                    isinstance(value, torch.Tensor) and value.numel() == 1
                )
                allowed.check(name, rate(group, name) if is_scheduled else value)
        self._passed = None
        self.check_changes(groups)

    def check_changes(self, groups: list[Options]) -> None:
        """Cheap enough for every step. The rates are left out, as they may be on a GPU."""
        for group in groups:
            for name in self._foreign.intersection(group):
                self._check_unused(name, group[name])
            if (values := list(map(group.get, self.shared))) != self._passed:
                self._check_shared(group, groups[0])
                self._passed = values

    def _check_shared(self, group: Options, first: Options) -> None:
        for name, allowed in self.shared.items():
            allowed.check(name, value := group[name])
            if _plain(value) != _plain(first[name]):
                raise ValueError(
                    f"{name} is {first[name]!r} in one group and {value!r} in another; the groups "
                    "share one Hessian, so only lr and weight_decay differ"
                )

    def _check_unused(self, name: str, value: Any) -> None:
        if not (value is None or (isinstance(value, Real) and value == _AS_WE_DO.get(name, 0))):
            raise ValueError(
                f"a parameter group has {name}={value!r}, which {self._name} does not honour; "
                f"remove it. Its options are {', '.join([*PER_GROUP, *self.shared])}"
            )


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


@functools.cache
def _options_of(family: type) -> frozenset[str]:
    """The constructors' arguments, of torch's optimizers and of ours."""
    kinds = [getattr(torch.optim, name) for name in torch.optim.__all__]
    ours: list[Any] = [family]
    for kind in ours:
        ours += [sub for sub in kind.__subclasses__() if sub.__module__.startswith("lrsfn.")]
    kinds = [kind for kind in kinds + ours if isinstance(kind, type)]
    names = {name for kind in kinds for name in inspect.signature(kind).parameters}
    return frozenset(names - {"params", "defaults", "arguments"})
