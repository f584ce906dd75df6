"""Deep Taylor decomposition, written as a forward computation so that it exports to ONNX.

A ReLU layer uses the z+ rule, and the first layer the bounded rule (Montavon et al., 2017).
The method defines nothing for signed activations. There, and at a residual sum, relevance is
shared by the size of each contribution, |x||w|. Normalisation, activations and scaling pass it on
unchanged. Biases take no share, so all of it reaches the pixels, except what falls on a unit that
only its bias has switched on.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from maculens_training.model.heads import DenseHead
from maculens_training.model.network import Network

EPSILON = 1e-9
_UNCHANGED = {
    *("relu", "gelu", "silu", "hardswish", "hardtanh", "dropout", "clone", "contiguous", "getitem"),
    *("layer_norm", "batch_norm", "_native_batch_norm_legit_no_training"),
}
Linear = Callable[..., Tensor]


class UnknownLayer(Exception):
    pass


class Flow(NamedTuple):
    """Relevance, as what came back times an activation that is yet to be multiplied in.

    The next layer first divides that activation by its own sums. Their ratio is known on the way
    forward, so a run keeps one tensor for each layer, and not two.
    """

    carried: Tensor
    activation: Tensor | None = None

    def whole(self) -> Tensor:
        return self.carried if self.activation is None else self.carried * self.activation

    def over(self, sums: Tensor) -> Tensor:
        if self.activation is None:
            return self.carried / sums
        return self.carried * (self.activation / sums)


class Decomposition:
    """One forward pass through a traced module, kept so that relevance can flow back."""

    def __init__(
        self, traced: fx.GraphModule, image: Tensor, bounds: tuple[float, float] | None
    ) -> None:
        """`bounds` are those of a picture. The features of a later layer have none."""
        interpreter = fx.Interpreter(traced, garbage_collect_values=False)
        interpreter.run(image, enable_io_processing=False)
        self.output: Tensor = interpreter.env[traced.graph.output_node().all_input_nodes[0]]
        self._values, self._bounds = interpreter.env, bounds
        self._nodes = list(traced.graph.nodes)
        self._from_image = {node for node in self._nodes if node.op == "placeholder"}
        for node in self._nodes:
            if self._from_image.intersection(node.all_input_nodes):
                self._from_image.add(node)

    def to_input(self, relevance: Tensor) -> Tensor:
        *layers, output = self._nodes
        flow = {output.all_input_nodes[0]: Flow(relevance)}
        for node in reversed(layers):
            if node in flow and node.op != "placeholder":
                for source, share in self._share(node, flow.pop(node)):
                    joined = source in flow and Flow(flow[source].whole() + share.whole())
                    flow[source] = joined or share
        (reached,) = flow.values()
        return reached.whole()

    def _share(self, node: fx.Node, flow: Flow) -> list[tuple[fx.Node, Flow]]:
        name = _operation(node)
        sources = [source for source in node.all_input_nodes if source in self._from_image]
        if name == "add" and len(sources) == 2:
            first, second = (self._values[source].abs() + EPSILON for source in sources)
            scaled = flow.over(first + second)
            return [(sources[0], Flow(scaled, first)), (sources[1], Flow(scaled, second))]
        if name == "mul":  # of a signal and its gate, the signal is the larger tensor
            return [(max(sources, key=lambda source: self._values[source].numel()), flow)]
        return [(sources[0], flow if name in _UNCHANGED else self._back(node, flow))]

    def _back(self, node: fx.Node, flow: Flow) -> Flow:
        name = _operation(node)
        arguments: Any = fx.map_arg(node.args, self._values.__getitem__)
        x = arguments[0]
        if name == "permute":
            order = arguments[1]
            return Flow(flow.whole().permute([order.index(axis) for axis in range(len(order))]))
        if name in ("view", "_unsafe_view"):
            return Flow(flow.whole().reshape(x.shape))
        if name == "upsample_bilinear2d":
            cells = flow.carried.shape[2:].numel() / x.shape[2:].numel()
            return Flow(F.adaptive_avg_pool2d(flow.whole(), x.shape[2:]) * cells)
        if name == "linear":
            return self._weighted(node, x, arguments[1], flow, F.linear, torch.matmul)
        if name == "conv2d":
            w, settings = arguments[1], arguments[3:]
            mixes = (
                w.shape[1:] == (x.shape[1], 1, 1) and self._values[node].shape[2:] == x.shape[2:]
            )
            pair = (_mixed, _unmixed) if mixes else _convolution(x, *settings)
            return self._weighted(node, x, w, flow, *pair)
        if name in ("avg_pool2d", "max_pool2d"):  # in proportion, as the method has it for both
            size, stride, padding = (*arguments[1:4], [0, 0])[:3]
            pooling = _convolution(x, stride, padding, [1, 1], x.shape[1])
            return self._weighted(node, x, torch.ones(x.shape[1], 1, *size), flow, *pooling)
        raise UnknownLayer(name)

    def _weighted(
        self, node: fx.Node, x: Tensor, w: Tensor, flow: Flow, forward: Linear, back: Linear
    ) -> Flow:
        source = node.all_input_nodes[0]
        if source.op == "placeholder" and self._bounds:
            low, high = self._bounds
            terms = [(x - low, w.clamp(min=0)), (x - high, w.clamp(max=0))]
        elif _rectified(source):
            terms = [(x, w.clamp(min=0))]
        else:
            terms = [(x.abs(), w.abs())]
        floor = torch.full((len(w),), EPSILON)  # as a bias, it costs no pass over the activations
        scaled = flow.over(_total([forward(*term, floor) for term in terms]))
        shares = [Flow(back(scaled, weights), inputs) for inputs, weights in terms]
        return shares[0] if len(shares) == 1 else Flow(_total([each.whole() for each in shares]))


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _operation(node: fx.Node) -> str:
    return "getitem" if node.target is operator.getitem else str(node.target).split(".")[-2:][0]


def _rectified(node: fx.Node) -> bool:
    name = _operation(node)
    keeps_sign = name.endswith("pool2d") or name in ("view", "_unsafe_view", "clone")
    return name == "relu" or (keeps_sign and _rectified(node.all_input_nodes[0]))


def _mixed(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    """A 1x1 convolution as a product, for which onnxruntime need not reorder the channels."""
    rows, w = x.reshape(x.shape[1], -1), w.flatten(1)
    if len(w) > len(rows):  # the bias takes a pass, so it goes on the narrower side
        sums = torch.cat([w, bias[:, None]], 1) @ torch.cat([rows, torch.ones(1, rows.shape[1])])
    else:
        sums = torch.addmm(bias[:, None], w, rows)
    return sums.reshape(1, -1, *x.shape[2:])


def _unmixed(y: Tensor, w: Tensor) -> Tensor:
    return (w.flatten(1).T @ y.flatten(2)).reshape(1, -1, *y.shape[2:])


def _convolution(
    x: Tensor, stride: Any = (1, 1), padding: Any = (0, 0), dilation: Any = (1, 1), groups: int = 1
) -> tuple[Linear, Linear]:
    """A convolution of `x`, and its transpose."""

    def forward(inputs: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.conv2d(inputs, w, bias, stride, padding, dilation, groups)

    def back(y: Tensor, w: Tensor) -> Tensor:
        reach = [d * (k - 1) + 1 for d, k in zip(dilation, w.shape[2:], strict=True)]
        centred = reach == [2 * each + 1 for each in padding]
        if centred and groups > 1 and y.shape[2:] != x.shape[2:]:
            rows, columns = (torch.arange(x.shape[2 + i]) % stride[i] == 0 for i in range(2))
            places = (rows[:, None] & columns).float()
            spread = F.interpolate(y, scale_factor=tuple(map(float, stride)))
            y = spread[..., : x.shape[2], : x.shape[3]] * places
        if centred and y.shape[2:] == x.shape[2:]:  # onnxruntime's Conv is several times faster
            turned = w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
            return F.conv2d(y, turned, None, 1, padding, dilation, groups)
        rest = [(x.shape[2 + i] + 2 * padding[i] - reach[i]) % stride[i] for i in range(2)]
        return F.conv_transpose2d(y, w, None, stride, padding, rest, groups, dilation)

    return forward, back


def trace(module: nn.Module, image: Tensor) -> fx.GraphModule:
    program = torch.export.export(module.eval(), (image,)).run_decompositions({})
    traced: fx.GraphModule = program.module(check_guards=False)
    return traced


def _from_level(traced: fx.GraphModule) -> fx.GraphModule:
    """Of a module that gives an output and a level, the part that starts from the level."""
    graph = traced.graph
    (image,), end = graph.find_nodes(op="placeholder"), graph.output_node()
    output, level = end.all_input_nodes
    level.replace_all_uses_with(image)
    end.args = ((output,),)
    graph.set_codegen(fx.graph.CodeGen())
    graph.eliminate_dead_code()
    return traced


class _Layers(nn.Module):
    """As far as the layer rules go: to a dense head's logits, or to a map head's features."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        (features, levels), head = self.network.encode(image), self.network.head
        output = head(features)[0] if isinstance(head, DenseHead) else features
        level = self.network.recipe.maps.explained_level
        return (output,) if level is None else (output, levels[level])


class Relevance(nn.Module):
    """What `relevance.onnx` holds: a one-hot class, to a heat map that sums to 1.

    It starts from the pixels, or from the level of the trunk that the recipe names.
    """

    def __init__(self, network: Network, pixels: Tensor) -> None:
        super().__init__()
        self.head, self.normaliser = network.head, network.normaliser
        self.traced = trace(_Layers(network), self.normaliser(pixels))
        self.from_pixels = network.recipe.maps.explained_level is None
        if not self.from_pixels:
            self.traced = _from_level(self.traced)

    def forward(self, start: Tensor, target: Tensor) -> Tensor:
        if self.from_pixels:
            layers = Decomposition(self.traced, self.normaliser(start), self.normaliser.bounds)
        else:
            layers = Decomposition(self.traced, start, None)
        return layers.to_input(self._at_output(layers.output, target)).sum((0, 1))

    def _at_output(self, features: Tensor, target: Tensor) -> Tensor:
        """Logits have no natural zero, so maps count by probability, and cells by a softmax."""
        head = self.head
        if isinstance(head, DenseHead):
            return F.pad(target, (0, features.shape[1] - target.shape[1]))
        _, cells = head(features)
        raising = target @ head.fc_weights().clamp(min=EPSILON)
        maps = raising * cells[0].amax(1).sigmoid()
        relevance = cells[0].softmax(1) * (maps / maps.sum()).T
        x, w = features[0].flatten(1).clamp(min=0), (head.maps.weight * head.readable).clamp(min=0)
        shares: Tensor = x * (w.T @ (relevance / (w @ x).clamp(min=EPSILON)))
        return shares.reshape(features.shape)
