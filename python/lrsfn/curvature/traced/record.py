"""Recording one autograd product as a linear program."""

import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature.graph import GradientGraph, Layer
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.redirect import ThreadMode
from lrsfn.curvature.traced import views
from lrsfn.curvature.traced.budget import active_budget
from lrsfn.curvature.traced.calls import BROADCASTING, Call
from lrsfn.curvature.traced.elementwise import fold
from lrsfn.curvature.traced.linearity import is_linear
from lrsfn.curvature.traced.matmul import MatMul
from lrsfn.curvature.traced.memory import geometry_of, note, read
from lrsfn.curvature.traced.nodes import Constant, Input, Node, Untraceable, keep_to_budget
from lrsfn.curvature.traced.rules import RULES, SKIPPED


@dataclass
class Trace:
    inputs: list[Input]  # the direction, per parameter
    outputs: list[Node | None]  # H times it
    # Per layer y: the cotangent that autograd carries back from y, and y's own tangent.
    cuts: list[tuple[Node, Node]]
    # Empty tensors that share the version counters of what the program was built from.
    sources: list[Tensor]


def record(graph: GradientGraph) -> Trace:
    """Raises Untraceable for a product that needs plain autograd."""
    trace = _record(graph)
    fold([*filter(None, trace.outputs), *[tangent for _, tangent in trace.cuts]])
    return trace


def _record(graph: GradientGraph) -> Trace:
    params, recorder = graph.layout.params, _Recorder(graph.layout)
    inputs = [Input(p.shape, p.dtype) for p in params]
    # The values that flow through the recording are never used, so nothing is initialised.
    directions = [p.new_empty(p.shape) for p in params]
    for direction, node in zip(directions, inputs, strict=True):
        note(direction, node)
    cotangents: dict[int, Node] = {}
    tangents: dict[int, Node] = {}
    with ExitStack() as stack:
        for index, layer in enumerate(graph.layers):
            _mark(layer, index, cotangents, tangents, stack)
        # The budget is this thread's, so a GPU's backward pass must not run on another.
        with graph.multiplying(), torch.autograd.set_multithreading_enabled(False), recorder:
            products = graph.product(directions)
    outputs = [None if product is None else read(product) for product in products]
    cuts = [(node, tangents[index]) for index, node in cotangents.items() if index in tangents]
    return Trace(inputs, outputs, cuts, recorder.sources())


def _mark(
    layer: Layer,
    index: int,
    cotangents: dict[int, Node],
    tangents: dict[int, Node],
    stack: ExitStack,
) -> None:
    """Whatever flows back into δ is the tangent of y, since the gradient is linear in δ."""

    def note_tangent(flowing: tuple[Tensor | None]) -> None:
        if flowing[0] is not None and (node := read(flowing[0])):
            tangents[index] = node

    def note_cotangent(flowing: tuple[Tensor | None]) -> tuple[Tensor] | None:
        if flowing[0] is None or not (node := read(flowing[0])):
            return None
        cotangents[index] = views.View([node], node.shape, node.dtype)
        own = flowing[0].new_empty(node.shape)
        note(own, cotangents[index])
        return (own,)

    if layer.delta is not None:
        vars(layer.delta.untyped_storage())["lrsfn_layer"] = index
        if layer.delta.grad_fn is not None:
            stack.enter_context(layer.delta.grad_fn.register_prehook(note_tangent))
            stack.enter_context(layer.node.register_prehook(note_cotangent))


@functools.cache
def _classify(operation: Any) -> tuple[str, Any, Any]:
    """An operation's kind, the one without side effects that computes its value, and its rule."""
    packet = operation.overloadpacket.__name__
    # A view with no rule is found from its strides when it is read.
    is_view = torch.Tag.inplace_view in operation.tags or operation.is_view
    if packet.endswith("_like") or packet.startswith("new_") or is_view and operation not in RULES:
        return "unrelated", operation, None
    if operation._schema.is_mutable:
        twins = getattr(torch.ops.aten, packet[:-1], None) if packet.endswith("_") else None
        twin = getattr(twins, operation._overloadname, None)
        return "unknown" if twin is None else "writing", twin, RULES.get(twin)
    # Only the shape of a result is needed, so the costly and the common are not run at all.
    kind = "elementwise" if packet in ("add", "div", "mul", "neg", "sub") else "pure"
    return "skipped" if operation in SKIPPED else kind, operation, RULES.get(operation)


class _Recorder(ThreadMode):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._device, self._weight_sizes = layout.device, set(layout.sizes)
        self._constants: dict[Any, Constant] = {}
        self._sources: list[tuple[Tensor, int]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Compilation is off here already, and the default guard against it imports it."""
        return False

    def sources(self) -> list[Tensor]:
        counters, nothing = [], {}
        for tensor, version in self._sources:
            if tensor._version != version:
                raise Untraceable("the product overwrites one of its coefficients")
            if tensor.dtype not in nothing:
                nothing[tensor.dtype] = tensor.new_empty(0)
            counters.append(tensor.detach())
            counters[-1].data = nothing[tensor.dtype]
        return counters

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (kind, operation, rule) = kwargs or {}, _classify(func)
        tangents: list[Tensor] = []
        if kwargs and _tangents_in(kwargs.values(), tangents) and tangents:
            raise Untraceable(f"the product passes {func} a tangent by keyword")
        arguments = [] if kind == "unrelated" else _tangents_in(args, tangents)
        if not tangents:
            return _counted(func, func(*args, **kwargs))
        if kind == "unknown" or types:
            raise Untraceable(f"the product uses {func}")
        if kind == "writing" and isinstance(arguments[0], Tensor):
            arguments[0] = arguments[0].clone()
        arguments = self._with_constants(arguments)
        if kind == "skipped":
            if nodes := rule(None, *arguments, **kwargs):
                if isinstance(nodes, Node):
                    return self._blank(nodes)
                return tuple(node and self._blank(node) for node in nodes)
            rule = None
        if kind == "elementwise" and _is_model(tangents[0], args):
            result = torch.empty_like(tangents[0])
        else:
            result = func(*args, **kwargs)
        results = (
            [t for t in result if t is not None] if type(result) in (tuple, list) else [result]
        )
        for tensor in results:
            self._check(tensor)
        nodes = rule and rule(result, *arguments, **kwargs)
        nodes = [nodes] if isinstance(nodes, Node) else nodes
        if not nodes or len(nodes) != len(results):
            nodes = _calls(operation, arguments, kwargs, results, [t.stride() for t in tangents])
        for tensor, node in zip(results, nodes, strict=True):
            note(tensor, node, overwritten=kind == "writing")
        return result

    def _check(self, result: Any) -> None:
        plain = type(result) is Tensor and result.layout is torch.strided and not result.is_nested
        if not (plain and result.dtype.is_floating_point and result.device == self._device):
            raise Untraceable("the product makes something other than dense, real tensors")

    def _with_constants(self, values: list[Any]) -> list[Any]:
        for index, value in enumerate(values):
            if type(value) is list:
                self._with_constants(value)
            elif isinstance(value, Tensor):
                values[index] = self._constant(value)
        return values

    def _constant(self, tensor: Tensor) -> Constant:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype.is_complex:
            raise Untraceable("the product reads something other than dense, real tensors")
        storage = tensor.untyped_storage()
        key = id(storage), geometry_of(tensor), tensor.dtype
        constant = self._constants.get(key)
        if constant is None:
            active_budget().exempt(tensor)
            layer = storage.__dict__.get("lrsfn_layer")
            constant = self._constants[key] = Constant(tensor.detach(), layer)
            if not tensor.is_inference():
                self._sources.append((tensor, tensor._version))
        return constant

    def _blank(self, node: Node) -> Tensor:
        # At batch 1 a weight's terms are outer products, and its rules need them as they are.
        if isinstance(node, MatMul) and node.work == node.size not in self._weight_sizes:
            node = node.elementwise()
        tensor = torch.empty(node.shape, dtype=node.dtype, device=self._device)
        note(tensor, node)
        return tensor


def _counted(operation: Any, result: Any) -> Any:
    """The result of an operation on constants. Those come often enough to check the budget."""
    if not operation.is_view and not operation._schema.is_mutable:
        for tensor in result if type(result) in (tuple, list) else [result]:
            if isinstance(tensor, Tensor) and tensor.layout is torch.strided:
                active_budget().count(tensor)
    keep_to_budget()
    return result


def _tangents_in(values: Iterable[Any], found: list[Tensor]) -> list[Any]:
    """`values` with nodes in place of tangents, which are also added to `found`."""
    replaced = []
    for value in values:
        if type(value) is list:
            value = _tangents_in(value, found)
        elif isinstance(value, Tensor) and (node := read(value)):
            found.append(value)
            value = node
        replaced.append(value)
    return replaced


def _is_model(tangent: Tensor, arguments: Sequence[Any]) -> bool:
    """Whether an elementwise result will have the shape and type of `tangent`."""
    for value in arguments:
        if value is tangent or type(value) in (int, float):
            continue
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != (
            tangent.shape,
            tangent.dtype,
        ):
            return False
    return True


def _calls(
    operation: Any, arguments: list[Any], keywords: Any, results: list[Tensor], strides: Any
) -> list[Node]:
    name = operation.overloadpacket.__name__
    lists = [value if type(value) is list else [value] for value in arguments]
    positions = {i for i, items in enumerate(lists) if any(isinstance(v, Node) for v in items)}
    if not is_linear(name, positions):
        raise Untraceable(f"the product uses {name}, which is not known to be linear")
    if name in BROADCASTING:
        shape = results[0].shape
        arguments = [views.expand(v, shape) if isinstance(v, Node) else v for v in arguments]
    size = sum(math.prod(tensor.shape) for tensor in results)
    call = Call(operation, arguments, keywords, size, strides)
    return [views.Item(call, i, tensor.shape, tensor.dtype) for i, tensor in enumerate(results)]
