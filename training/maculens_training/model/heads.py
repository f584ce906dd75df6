"""What follows the trunk: features and dropout masks to logits, and to maps where there are any."""

from itertools import combinations, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maculens.bundle.manifest import Dropout
from maculens.bundle.vocabulary import Vocabulary
from maculens_training.recipes.schema import Architecture

CONTENDERS = 8  # for each cell that is pooled: a power of two


def local_channels(design: Architecture, width: int) -> Tensor:
    return torch.arange(width) < width // 2 * design.local_lesions


def pool(cells: Tensor, top_k: int) -> Tensor:
    return cells.topk(min(top_k, cells.shape[-1]), sorted=False).values.mean(-1)


def _mean_of_highest(values: Tensor, count: int) -> Tensor:
    """Along a first axis of `count` times a power of two. onnxruntime's TopK goes row by row."""
    ranks = list(values.chunk(count))
    while len(ranks[0]) > 1:
        for i, j in combinations(range(count), 2):
            ranks[i], ranks[j] = ranks[i].maximum(ranks[j]), ranks[i].minimum(ranks[j])
        # Of two sorted lists, one's best against the other's worst leaves the best of both.
        first, second = zip(*(rank.chunk(2) for rank in ranks), strict=True)
        ranks = list(map(torch.maximum, first, reversed(second)))
    return torch.cat(ranks).mean(0)


def he_uniform(*layers: nn.Module) -> None:
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)


class MapHead(nn.Module):
    """The A+L head: channel dropout, a map for each finding, pooling, diagnosis."""

    def __init__(self, design: Architecture, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        self.design = design
        self.dropouts = (
            (Dropout(input="mask", shape=(width,), rate=design.dropout),) if design.dropout else ()
        )
        self.mapped = list(vocabulary.findings if design.class_maps else vocabulary.lesions)
        self.first_lesion = len(self.mapped) - len(vocabulary.lesions)
        self.maps = nn.Linear(width, len(self.mapped))
        nn.init.constant_(self.maps.bias, -2)
        self.readable = nn.Buffer(torch.ones_like(self.maps.weight), persistent=False)
        if design.local_lesions:
            self.readable[self.first_lesion :] = local_channels(design, width)
        classes = vocabulary.classes
        signs = torch.tensor([[m in c.signs for m in self.mapped] for c in classes.values()])
        own = torch.tensor([[m == name for m in self.mapped] for name in classes])
        self.signs = nn.Buffer(signs, persistent=False)
        self.connected = nn.Buffer(signs | own.any(0), persistent=False)
        self.diagnosis_weight = nn.Parameter(own + signs * 0.1)
        self.diagnosis_bias = nn.Parameter(torch.zeros(len(classes)))
        self.context = None
        if design.context:
            output = nn.Linear(design.context, len(vocabulary.findings), bias=False)
            nn.init.zeros_(output.weight)
            self.context = nn.Sequential(nn.Linear(2 * width, design.context), nn.GELU(), output)
        if design.head == "plain_maps":
            he_uniform(self.maps)
            nn.init.kaiming_uniform_(self.diagnosis_weight, nonlinearity="relu")

    def forward(self, features: Tensor, *masks: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (classes, then lesions) and map logits, for each image or for each mask."""
        weights = (self.maps.weight * self.readable)[None]
        # Masking the weights equals masking the channels, and leaves the features uncopied.
        for mask in masks:
            weights = weights * mask[:, None]
        cells = weights @ features.flatten(2).squeeze(0) + self.maps.bias[:, None]
        pooled = pool(cells, self.design.top_k)
        return self._logits(pooled, features, *masks), cells

    def sample(self, features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """One image under many masks: each pass's logits, and the mean of their maps.

        Only a map's highest cells are pooled, so the passes read only its contenders.
        """
        weights, bias = self.maps.weight * self.readable, self.maps.bias[:, None]
        cells, top_k = features.permute(0, 2, 3, 1).flatten(0, 2), self.design.top_k
        if len(cells) < CONTENDERS * top_k:
            logits, each = self(features, mask)
            return logits, each.mean(0)
        maps = F.linear(weights * mask.mean(0), cells)
        places = maps.topk(CONTENDERS * top_k, sorted=False).indices.T
        passes = F.linear((F.embedding(places, cells) * weights).flatten(0, 1), mask)
        pooled = _mean_of_highest(passes.unflatten(0, places.shape), top_k) + bias
        return self._logits(pooled.T, features, mask), maps + bias

    def _logits(self, pooled: Tensor, features: Tensor, *masks: Tensor) -> Tensor:
        logits = torch.cat([self._diagnose(pooled), pooled[:, self.first_lesion :]], 1)
        if self.context is None:
            return logits
        # Row by row first, which onnxruntime runs five times as fast.
        rows = features.permute(0, 2, 3, 1).flatten(0, 1)
        means, highest = (r.unflatten(0, (len(features), -1)) for r in (rows.mean(1), rows.amax(1)))
        whole = torch.stack([means.mean(1), highest.amax(1) / 4], 1)
        for mask in masks:
            whole = whole * mask[:, None]
        added: Tensor = self.context(whole.flatten(1))
        return logits + added

    def fc_weights(self) -> Tensor:
        """A class's own map can make a sign redundant, but a sign never counts against it."""
        if self.design.diagnosis == "max":
            return self.connected.float()
        if self.design.head == "plain_maps":
            return self.diagnosis_weight
        weights = self.diagnosis_weight * self.connected
        return torch.where(self.signs, weights.clamp(min=0.03), weights)

    def _diagnose(self, pooled: Tensor) -> Tensor:
        if self.design.diagnosis == "max":
            return pooled[:, None].masked_fill(~self.connected, -1e4).amax(2)
        if self.design.class_maps:
            # The diagnosis would otherwise turn a lesion's map into a second map of its disease.
            split = self.first_lesion
            pooled = torch.cat([pooled[:, :split], pooled[:, split:].detach()], 1)
        return F.linear(pooled, self.fc_weights(), self.diagnosis_bias)


class DenseHead(nn.Module):
    """An ordinary classifier, with no maps: convolution blocks, then dense layers.

    Dropout may follow each of them. All before the first dropout is `leading`, and runs once.
    """

    def __init__(self, design: Architecture, vocabulary: Vocabulary, example: Tensor) -> None:
        super().__init__()
        self.mapped: list[str] = []
        steps: list[tuple[nn.Module, float]] = [
            (_block(*widths), design.block_dropout)
            for widths in pairwise([example.shape[1], *design.blocks])
        ]
        if design.grid:
            steps.append((nn.AdaptiveAvgPool2d(design.grid), 0))
        steps.append((nn.Flatten(), 0))
        flat = nn.Sequential(*(layer for layer, _ in steps))(example).shape[1]
        widths = [flat, *design.dense]
        steps += [
            (nn.Sequential(nn.Linear(*w), nn.ReLU()), design.dropout) for w in pairwise(widths)
        ]
        self.layers = nn.Sequential(*(layer for layer, _ in steps))
        self.output = nn.Linear(widths[-1], len(vocabulary.findings))
        if design.trunk:
            he_uniform(*self.modules())
        self._dropped = [index for index, (_, rate) in enumerate(steps) if rate]
        self._cut = self._dropped[0] + 1 if self._dropped else len(steps)
        self.dropouts = tuple(
            Dropout(
                input=f"mask_{i}", shape=self.layers[: i + 1](example).shape[1:], rate=steps[i][1]
            )
            for i in self._dropped
        )

    def leading(self, features: Tensor) -> Tensor:
        for layer in list(self.layers)[: self._cut]:
            features = layer(features)
        return features

    def forward(self, features: Tensor, *masks: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and no maps, for each image or for each pass's masks."""
        after = dict(zip(self._dropped, masks, strict=False))
        for index, layer in enumerate(self.layers):
            if index >= self._cut:
                features = layer(features)
            if index in after:
                features = features * after[index]
        logits = self.output(features)
        return logits, logits[:, :0, None]


def _block(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(width, width, 3, padding=1), nn.ReLU()),
        nn.MaxPool2d(2),
    )
