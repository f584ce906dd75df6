"""A recipe's network: normaliser, trunk and head."""

from collections.abc import Callable, Sequence
from functools import partial

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maculens_training.model.expansions import blocks_of, narrow
from maculens_training.model.heads import DenseHead, MapHead, local_channels
from maculens_training.recipes.schema import Architecture, Recipe

CACHED_PIXELS = 2**20
DIM = 0.12 * 255  # added to the light, so that the noise in a dark part is not blown up
Enlarge = Callable[[Tensor, Sequence[int]], Tensor]
_BILINEAR: Enlarge = partial(F.interpolate, mode="bilinear")


class Normaliser(nn.Module):
    """Bytes (batch, height, width, channels) to what the backbone takes."""

    def __init__(self, *, local_contrast: bool) -> None:
        super().__init__()
        self.local_contrast = local_contrast
        self.bounds = (-4.0, 4.0) if local_contrast else (-2.0, 2.45)

    def forward(self, pixels: Tensor) -> Tensor:
        image = pixels.permute(0, 3, 1, 2).float()
        if not self.local_contrast:
            return (image - 0.45 * 255) / (0.225 * 255)
        # Dividing by the local mean removes a camera's colour cast and uneven lighting.
        lit = (image[:, :1] * (25 / 255) - 0.6).clamp(0, 1)
        lifted, cover = (image + DIM) * lit, _blur(lit) + 1e-3
        light = (_blur(lifted) + DIM * 1e-3) / cover
        contrast = lifted / _enlarge(light, image.shape[2:]) - lit
        spread = contrast.abs().mean((1, 2, 3), keepdim=True)
        return torch.clamp(contrast * (spread * 1.5 + 0.02).reciprocal(), *self.bounds)


def _shares(image: Tensor, size: Sequence[int]) -> list[Tensor]:
    """Bilinear interpolation as two matrices, whose products onnxruntime runs faster."""
    return [
        F.interpolate(torch.eye(old, device=image.device)[None], new, mode="linear")[0]
        for old, new in zip(image.shape[2:], size, strict=True)
    ]


def _enlarge(image: Tensor, size: Sequence[int]) -> Tensor:
    rows, columns = _shares(image, size)
    return rows.T @ (image @ columns)


def _enlarge_cells(level: Tensor, size: Sequence[int]) -> Tensor:
    """The same, for a level that has its channels last in memory."""
    (rows, columns), cells = _shares(level, size), level.permute(0, 2, 3, 1)
    taller: Tensor = (rows.T @ cells.flatten(2)).unflatten(2, cells.shape[2:])
    return (columns.T @ taller).permute(0, 3, 1, 2)


def _blur(image: Tensor) -> Tensor:
    # Pooling by 16, in the form that onnxruntime runs four times as fast.
    rows, columns = (side // 16 for side in image.shape[2:])
    bands = image[..., : rows * 16, : columns * 16].unflatten(2, (rows, 16)).mean(3)
    coarse = bands.unflatten(3, (columns, 16)).mean(4)
    return F.avg_pool2d(F.avg_pool2d(coarse, 3, 1, 1), 5, 1, 2)


class Trunk(nn.Module):
    """The backbone, and the projection of its levels to the head's features."""

    def __init__(self, design: Architecture, channels: int, *, pretrained: bool) -> None:
        super().__init__()
        self.stages, self.width = design.stages, channels
        self.backbone = None
        if design.trunk:
            self.backbone = timm.create_model(
                design.trunk,
                pretrained=pretrained,
                features_only=True,
                in_chans=channels,
                out_indices=tuple(range(max(design.stages) + 1)),
                drop_path_rate=design.drop_path or None,
                **design.trunk_options,
            )
            if design.expansions:
                blocks = blocks_of(self.backbone, len(design.expansions))
                for block, count in zip(blocks, design.expansions, strict=True):
                    narrow(block, torch.arange(count))
            widths = self.backbone.feature_info.channels()  # type: ignore[union-attr, operator]
            self.width = design.width if design.head == "maps" else widths[-1]
        self.projections = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(widths[stage]), nn.Linear(widths[stage], design.width))
            for stage in design.stages
            if design.head == "maps"
        )
        coarse = ~local_channels(design, self.width)[:, None, None]
        self.global_channels = nn.Buffer(coarse, persistent=False)

    def forward(self, image: Tensor, enlarge: Enlarge = _BILINEAR) -> tuple[Tensor, list[Tensor]]:
        """The head's features, and each of the backbone's levels."""
        levels = [image] if self.backbone is None else self.backbone(image)
        if not self.projections:
            return levels[-1], levels
        features, *coarser = (
            project(levels[stage].permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for stage, project in zip(self.stages, self.projections, strict=True)
        )
        for level in coarser:
            features = features + enlarge(level * self.global_channels, features.shape[2:])
        return F.gelu(features), levels


class Network(nn.Module):
    def __init__(self, recipe: Recipe, *, pretrained: bool = False) -> None:
        super().__init__()
        self.recipe = recipe
        design, steps = recipe.network, recipe.preprocessing
        self.normaliser = Normaliser(local_contrast=design.local_contrast)
        self.trunk = Trunk(design, len(steps.mode), pretrained=pretrained)
        self.head: MapHead | DenseHead
        if design.head == "dense":
            with torch.no_grad():
                blank = torch.zeros(1, len(steps.mode), steps.height, steps.width)
                self.head = DenseHead(design, recipe.vocabulary, self.trunk.eval()(blank)[0])
        else:
            self.head = MapHead(design, recipe.vocabulary, self.trunk.width)
        self.train()

    def keep_statistics(self, kept: bool) -> None:
        """Stop batch normalisation from learning its means and variances, or let it again."""
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.train(not kept)

    def encode(self, image: Tensor, enlarge: Enlarge = _BILINEAR) -> tuple[Tensor, list[Tensor]]:
        """All that comes before dropout, and so runs once for an image."""
        features, levels = self.trunk(image, enlarge)
        return self.head.leading(features) if isinstance(self.head, DenseHead) else features, levels

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """One pass for each normalised image: with dropout in training, without it otherwise."""
        masks = [
            F.dropout(image.new_ones(len(image), *layer.shape), layer.rate)
            for layer in self.head.dropouts
            if self.training
        ]
        return self.answer(self.features_of(image), *masks)

    def features_of(self, image: Tensor) -> Tensor:
        with _half_precision(image):
            return torch.cat(
                [
                    self.encode(part.contiguous(memory_format=torch.channels_last))[0]
                    for part in image.split(self._at_once(image))
                ]
            )

    def answer(self, features: Tensor, *masks: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.head, DenseHead):
            with _half_precision(features):
                logits, cells = self.head(features, *masks)
        else:
            logits, cells = self.head(features.float(), *masks)
        return logits.float(), cells.float()

    def _at_once(self, image: Tensor) -> int:
        """A few images stay in a CPU's cache. Statistics that are being learned need them all."""
        if image.is_cuda or not self.recipe.schedule.frozen_statistics:
            return len(image)
        return max(CACHED_PIXELS // image[0, 0].numel(), 1)


def _half_precision(image: Tensor) -> torch.autocast:
    # bfloat16 more than doubles the speed where the hardware has it, and crawls elsewhere.
    on_cpu = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    fast = torch.cuda.is_bf16_supported() if image.is_cuda else on_cpu
    return torch.autocast(image.device.type, torch.bfloat16, enabled=fast)


class Encoder(nn.Module):
    """What `trunk.onnx` holds: pixels to the head's features and the gate's summary.

    It also gives the level from which an explanation starts, if that is not the pixels.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self._level = network, network.recipe.maps.explained_level
        self.outputs = ["features", "summary", *["level"] * (self._level is not None)]

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features, levels = self.network.encode(self.network.normaliser(pixels), _enlarge_cells)
        if isinstance(self.network.head, MapHead):
            features = features.permute(0, 2, 3, 1)  # as they are made, and as the head reads them
        # The middle is where a photograph must show the macula's detail.
        middles = [_middle(level) for level in levels[-3:]]
        # Normalisation hides exposure and colour from the backbone, and the gate needs both.
        grid = pixels[:, ::8, ::8].float() / 255
        colour = [grid.mean((1, 2)), grid.square().mean((1, 2)), grid.sqrt().mean((1, 2))]
        pooled = [*map(_means, levels), *(middle.mean((2, 3)) for middle in middles)]
        kept = [] if self._level is None else [levels[self._level]]
        return features, torch.cat([*colour, *pooled], 1), *kept


def _middle(level: Tensor) -> Tensor:
    rows, columns = (side // 3 for side in level.shape[2:])
    return level[..., rows : level.shape[2] - rows, columns : level.shape[3] - columns]


def _means(level: Tensor) -> Tensor:
    """onnxruntime keeps channels in blocks of 16. It pools whole blocks fast, and others slowly."""
    if level.shape[1] % 16:
        return level.mean((2, 3))
    return F.avg_pool2d(level, level.shape[2:]).flatten(1)
