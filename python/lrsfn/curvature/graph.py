"""The gradient of a loss with its own graph, checked to be worth differentiating."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from lrsfn.curvature import costs, custom_functions, rewrites
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.refusal import refuse
from lrsfn.curvature.second_order import Hooks, Seen, backward_pass, parameter_hooks
from lrsfn.curvature.walk import leaf_ids, nodes_behind

DISCONNECTED = (
    "the loss does not depend on the parameters; compute it from them inside the closure, "
    "outside torch.no_grad(), and return it without .detach() or .item()"
)
_LAYERS = {"MmBackward0", "AddmmBackward0", "ConvolutionBackward0"}
# torch's own Functions that hand their gradients on unchanged.
_TRANSPARENT = {"BackwardHookFunctionBackward", "_DDPSinkBackward"}


@dataclass(eq=False)
class Layer:
    """A matrix product or convolution y of the loss, whose δ = ∂L/∂y has storage of its own."""

    node: Any
    delta: Tensor | None = None

    def own_delta(self, outputs: rewrites.Gradients) -> rewrites.Gradients | None:
        if outputs[0] is None:
            return None
        self.delta = outputs[0].clone()
        return (self.delta,)


class GradientGraph:
    """`gradients[i]` is ∂L/∂params[i] as no hook has changed it, or None if that is unused."""

    def __init__(self, loss: Tensor, layout: Layout, seen: Seen) -> None:
        self.layout, self.seen = layout, seen
        self._live = tuple(p for p in layout.params if p.requires_grad)
        nodes = nodes_behind([loss])
        custom = [node for node in nodes if custom_functions.is_custom(node)]
        custom += custom_functions.hidden_nodes(nodes, layout)
        if not nodes:
            raise ValueError(DISCONNECTED)
        sizes = [_output_size(node) for node in nodes]
        self.elements, self.widest = sum(sizes), max(sizes)
        names = [type(node).__name__ for node in nodes]
        self.kinds, self._operations = frozenset(names), sum(map(costs.operations_in, names))
        self.untraced = _reason_not_to_trace(custom)
        # A custom backward is user code too.
        seen.recomputes |= self.untraced is not None
        if not self.untraced and not self.repays_tracing(costs.USUAL_PRODUCTS):
            self.untraced = "the loss is too small to repay tracing"
        self.layers: list[Layer] = []
        self._product_hooks: list[tuple[Any, rewrites.Hook]] = []
        seen.hooks += _module_hooks(custom)
        with self._differentiating(), ExitStack() as stack:
            if custom:
                stack.enter_context(custom_functions.vetting(loss, custom, layout))
            if leaf_ids(nodes).isdisjoint(map(id, self._live)):
                raise ValueError(DISCONNECTED)
            for node in nodes:
                self._prepare(node, stack)
            found = torch.autograd.grad(loss, self._live, create_graph=True, allow_unused=True)
            self.gradients = self._per_parameter(found)
            self._slopes = [
                slope.to_dense() if slope is not None and slope.requires_grad else None
                for slope in self.gradients
            ]

    def repays_tracing(self, products: int) -> bool:
        sizes = self._operations, self.elements, self.layout.size
        return costs.tracing_pays(self.layout.device, *sizes, products)

    def coarsest_rounding(self) -> float:
        """The machine epsilon of the least precise tensor in a product."""
        nodes = nodes_behind(slope for slope in self._slopes if slope is not None)
        dtypes = {out.dtype for node in nodes for out in node._input_metadata}
        inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
        return max(torch.finfo(dtype).eps for dtype in [self.layout.dtype, *inexact])

    def _prepare(self, node: Any, stack: ExitStack) -> None:
        name = type(node).__name__
        if name in _LAYERS and not self.untraced:
            self.layers.append(Layer(node))
            stack.enter_context(node.register_prehook(self.layers[-1].own_delta))
        if name in rewrites.REWRITES:
            stack.enter_context(node.register_hook(hook := rewrites.REWRITES[name](node)))
            if name in rewrites.IN_PRODUCTS_TOO:
                self._product_hooks.append((node, hook))
        elif name == "Error":
            refuse("a once_differentiable Function is differentiated inside the loss")

    def _per_parameter(self, values: Sequence[Tensor | None]) -> list[Tensor | None]:
        if len(values) == len(self.layout.params):
            return list(values)
        found = dict(zip(map(id, self._live), values, strict=True))
        return [found.get(id(p)) for p in self.layout.params]

    def _differentiating(self) -> AbstractContextManager[object]:
        return backward_pass(replace(self.seen, hooks=self.hooks()), self.layout.device)

    def hooks(self) -> list[Hooks]:
        return self.seen.hooks + parameter_hooks(self._live)

    @contextmanager
    def multiplying(self) -> Iterator[None]:
        """The context in which to call `product`."""
        try:
            with self._differentiating(), ExitStack() as stack:
                for node, hook in self._product_hooks:
                    stack.enter_context(node.register_hook(hook))
                yield
        except RuntimeError as error:
            if "derivative for" not in str(error) or "not implemented" not in str(error):
                raise
            refuse(f"the loss uses an operation with no second derivative ({error})")

    def product(self, directions: Sequence[Tensor | None]) -> list[Tensor | None]:
        """H v, both as one tensor per parameter. A direction with no slope is not read."""
        pairs = [(g, v) for g, v in zip(self._slopes, directions, strict=True) if g is not None]
        if not pairs:
            return [None] * len(self._slopes)
        slopes, weights = zip(*pairs, strict=True)
        # torch.autograd.grad would first compare every shape in Python, for a tenth of the time.
        found = _engine_run_backward(
            slopes, weights, True, False, self._live, True, accumulate_grad=False
        )
        return self._per_parameter(found)


def _output_size(node: Any) -> int:
    return sum(math.prod(out.shape) for out in node._input_metadata if not out.is_nested_tensor)


def _module_hooks(nodes: Sequence[Any]) -> Iterator[Hooks]:
    for node in nodes:
        if type(node).__name__ == "BackwardHookFunctionBackward":
            # A handle is the only way to the table that holds a module's backward hooks.
            with node.register_hook(print) as handle:
                table = handle.hooks_dict_ref()
            yield table


def _reason_not_to_trace(custom: Sequence[Any]) -> str | None:
    """Such code may call kernels that a trace cannot see."""
    names = [node.name() for node in custom if type(node).__name__ not in _TRANSPARENT]
    return f"the loss uses the custom Function {names[0]}" if names else None
