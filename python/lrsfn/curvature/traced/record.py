"""Recording one autograd product as a linear program."""

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lrsfn.curvature.graph import GradientGraph, Layer
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.traced import views
from lrsfn.curvature.traced.calls import BROADCASTING, Call
from lrsfn.curvature.traced.elementwise import fold
from lrsfn.curvature.traced.matmul import MatMul
from lrsfn.curvature.traced.nodes import Constant, Input, Node, inverse, memory_order
from lrsfn.curvature.traced.rules import RULES, SKIPPED, Untraceable
from lrsfn.curvature.traced.views import Geometry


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
    params, recorder = graph.layout.params, _Recorder(graph.layout)
    inputs = [Input(p.shape, p.dtype) for p in params]
    # The values that flow through the recording are never used, so nothing is initialised.
    directions = [p.new_empty(p.shape) for p in params]
    for direction, node in zip(directions, inputs, strict=True):
        recorder.write(direction, node)
    cotangents: dict[int, Node] = {}
    tangents: dict[int, Node] = {}
    with ExitStack() as stack:
        for index, layer in enumerate(graph.layers):
            _mark(layer, index, recorder, cotangents, tangents, stack)
        with graph.multiplying(), recorder:
            products = graph.product(directions)
    outputs = [None if product is None else recorder.read(product) for product in products]
    cuts = [(node, tangents[index]) for index, node in cotangents.items() if index in tangents]
    sources = recorder.sources()
    fold([*filter(None, outputs), *[tangent for _, tangent in cuts]])
    return Trace(inputs, outputs, cuts, sources)


def _mark(
    layer: Layer,
    index: int,
    recorder: "_Recorder",
    cotangents: dict[int, Node],
    tangents: dict[int, Node],
    stack: ExitStack,
) -> None:
    """Whatever flows back into δ is the tangent of y, since the gradient is linear in δ."""

    def note_tangent(flowing: tuple[Tensor | None]) -> None:
        if flowing[0] is not None and (node := recorder.read(flowing[0])):
            tangents[index] = node

    def note_cotangent(flowing: tuple[Tensor | None]) -> tuple[Tensor] | None:
        if flowing[0] is None or not (node := recorder.read(flowing[0])):
            return None
        cotangents[index] = views.View([node], node.shape, node.dtype)
        own = flowing[0].new_empty(node.shape)
        recorder.write(own, cotangents[index])
        return (own,)

    if layer.delta is not None:
        vars(layer.delta.untyped_storage())["lrsfn_layer"] = index
        if layer.delta.grad_fn is not None:
            stack.enter_context(layer.delta.grad_fn.register_prehook(note_tangent))
            stack.enter_context(layer.node.register_prehook(note_cotangent))


def _geometry(tensor: Tensor) -> Geometry:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def _dense_order(geometry: Geometry, length: int) -> Sequence[int] | None:
    """The order of dimensions in memory, if the geometry covers a storage of `length` once."""
    _, shape, strides = geometry
    order, expected = memory_order(strides), 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != expected:
            return None
        expected *= shape[axis]
    return order if expected == length else None


class _Memory:
    """What a storage holds: its first view covers all of it, and the others are known so far."""

    def __init__(self, tensor: Tensor, geometry: Geometry, node: Node) -> None:
        self.length = tensor.untyped_storage().nbytes() // tensor.itemsize
        self.views, self.dtype = {geometry: node}, tensor.dtype

    def flat(self) -> Node:
        geometry, node = next(iter(self.views.items()))
        order = _dense_order(geometry, self.length)
        if order is None:
            return views.Overwrite(None, node, geometry, self.length)
        return views.reshape(views.permute(node, order), [self.length])

    def view(self, geometry: Geometry) -> Node:
        if geometry not in self.views:
            order = _dense_order(geometry, self.length)
            if order is None:
                node: Node = views.Strided(self.flat(), geometry)
            else:
                node = views.reshape(self.flat(), [geometry[1][axis] for axis in order])
                node = views.permute(node, inverse(order))
            self.views[geometry] = node
        return self.views[geometry]


@functools.cache
def _classify(operation: Any) -> tuple[str, Any]:
    """The kind of an operation, and the one without side effects that computes its value."""
    packet = operation.overloadpacket.__name__
    if packet.endswith("_like") or packet.startswith("new_"):
        return "unrelated", operation
    if torch.Tag.inplace_view in operation.tags or (operation.is_view and operation not in RULES):
        # Such a result is found from its strides when it is read.
        return "unrelated", operation
    if not operation._schema.is_mutable:
        return "pure", operation
    twins = getattr(torch.ops.aten, packet[:-1], None) if packet.endswith("_") else None
    twin = getattr(twins, operation._overloadname, None)
    return "unknown" if twin is None else "writing", twin


class _Recorder(TorchDispatchMode):
    """Tangents are recognised by their storage, so views and in-place writes need no tracking."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._device, self._weight_sizes = layout.device, set(layout.sizes)
        self._constants: dict[Any, Constant] = {}
        self._sources: list[tuple[Tensor, int]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Compilation is off here already, and the default guard against it imports it."""
        return False

    def read(self, tensor: Tensor) -> Node | None:
        memory = self._memory(tensor)
        if memory is not None and memory.dtype != tensor.dtype:
            raise Untraceable("the product reinterprets its numbers")
        return None if memory is None else memory.view(_geometry(tensor))

    def write(self, tensor: Tensor, node: Node) -> None:
        """Note that a new tensor, or a new view, holds `node`."""
        self._check(tensor)
        memory = self._memory(tensor)
        if memory is None:
            memory = _Memory(tensor, _geometry(tensor), node)
            vars(tensor.untyped_storage())["lrsfn_memory"] = memory
        memory.views.setdefault(_geometry(tensor), node)

    def sources(self) -> list[Tensor]:
        counters = []
        for tensor, version in self._sources:
            if tensor._version != version:
                raise Untraceable("the product overwrites one of its coefficients")
            counters.append(tensor.detach())
            counters[-1].data = tensor.new_empty(0)
        return counters

    def _memory(self, tensor: Tensor) -> _Memory | None:
        if tensor.layout != torch.strided:
            return None
        return getattr(tensor.untyped_storage(), "lrsfn_memory", None)

    def _check(self, result: Any) -> None:
        plain = type(result) is Tensor and result.layout == torch.strided and not result.is_nested
        if not (plain and result.is_floating_point() and result.device == self._device):
            raise Untraceable("the product makes something other than dense, real tensors")

    def _overwrite(self, tensor: Tensor, node: Node) -> None:
        self._check(tensor)
        memory, geometry = self._memory(tensor), _geometry(tensor)
        new = _Memory(tensor, geometry, node)
        if memory is not None and node.size != memory.length:
            whole = views.Overwrite(memory.flat(), node, geometry, memory.length)
            new.views = {(0, (memory.length,), (1,)): whole, geometry: node}
        vars(tensor.untyped_storage())["lrsfn_memory"] = new

    def _has_tangent(self, values: Any) -> bool:
        for value in values:
            if isinstance(value, Tensor):
                if self._memory(value) is not None:
                    return True
            elif type(value) is list and self._has_tangent(value):
                return True
        return False

    def _translate(self, value: Any) -> Any:
        if type(value) is list:
            return [self._translate(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if node := self.read(value):
            return node
        if value.layout != torch.strided or value.is_nested or value.is_complex():
            raise Untraceable("the product reads something other than dense, real tensors")
        storage = value.untyped_storage()
        key = id(storage), _geometry(value), value.dtype
        if key not in self._constants:
            self._constants[key] = Constant(value.detach(), getattr(storage, "lrsfn_layer", None))
            if not value.is_inference():
                self._sources.append((value, value._version))
        return self._constants[key]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs and self._has_tangent(kwargs.values()):
            raise Untraceable(f"the product passes {func} a tangent by keyword")
        kind, operation = _classify(func) if self._has_tangent(args) else ("unrelated", func)
        if kind == "unrelated":
            return func(*args, **kwargs)
        if kind == "unknown" or types:
            raise Untraceable(f"the product uses {func}")
        operands = list(args)
        if kind == "writing" and self._memory(args[0]) is None:
            operands[0] = args[0].clone()
        arguments = [self._translate(value) for value in operands]
        if operation in SKIPPED and (nodes := RULES[operation](None, *arguments, **kwargs)):
            if isinstance(nodes, Node):
                return self._blank(nodes)
            return tuple(node and self._blank(node) for node in nodes)
        strides = [t.stride() for t in _tensors(operands) if self._memory(t) is not None]
        result = func(*args, **kwargs)
        results = [result] if not isinstance(result, tuple | list) else list(result)
        results = [tensor for tensor in results if tensor is not None]
        for tensor in results:
            self._check(tensor)
        rule = None if operation in SKIPPED else RULES.get(operation)
        node = rule and rule(result, *arguments, **kwargs)
        nodes = [node] if node else _calls(operation, arguments, kwargs, results, strides)
        for tensor, node in zip(results, nodes, strict=True):
            (self._overwrite if kind == "writing" else self.write)(tensor, node)
        return result

    def _blank(self, node: Node) -> Tensor:
        # At batch 1 a weight's terms are outer products, and its rules need them as they are.
        if isinstance(node, MatMul) and node.work == node.size not in self._weight_sizes:
            node = node.elementwise()
        tensor = torch.empty(node.shape, dtype=node.dtype, device=self._device)
        self.write(tensor, node)
        return tensor


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    items = [item for value in values for item in (value if type(value) is list else [value])]
    return [item for item in items if isinstance(item, Tensor)]


def _calls(
    operation: Any, arguments: list[Any], keywords: Any, results: list[Tensor], strides: Any
) -> list[Node]:
    if operation.overloadpacket.__name__ in BROADCASTING:
        shape = results[0].shape
        arguments = [views.expand(v, shape) if isinstance(v, Node) else v for v in arguments]
    size = sum(math.prod(tensor.shape) for tensor in results)
    call = Call(operation, arguments, keywords, size, strides)
    return [views.Item(call, i, tensor.shape, tensor.dtype) for i, tensor in enumerate(results)]
