"""The A+L network: trunk, channel dropout, a map for each finding, pooling, diagnosis."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maculens.inference.vocabulary import Vocabulary
from maculens_training.recipe import Architecture, Recipe


class Normaliser(nn.Module):
    """Bytes (batch, height, width, channels) to what the backbone takes."""

    def __init__(self, *, local_contrast: bool) -> None:
        super().__init__()
        self.local_contrast = local_contrast
        self.bounds = (-4.0, 4.0) if local_contrast else (-2.0, 2.45)

    def forward(self, pixels: Tensor) -> Tensor:
        image = pixels.permute(0, 3, 1, 2).float() / 255
        if not self.local_contrast:
            return (image - 0.45) / 0.225
        # Dividing by the local mean removes a camera's colour cast and uneven lighting.
        lit = (image[:, :1] * 25 - 0.6).clamp(0, 1)
        light = _blur(image * lit) / (_blur(lit) + 1e-3)
        light = F.interpolate(light, image.shape[2:], mode="bilinear")
        contrast = (image - light) / (light + 0.12) * lit
        return (contrast / (contrast.abs().mean((1, 2, 3), keepdim=True) * 1.5 + 0.02)).clamp(
            *self.bounds
        )


def _blur(image: Tensor) -> Tensor:
    coarse = F.avg_pool2d(image, 16)
    return F.avg_pool2d(F.avg_pool2d(coarse, 3, 1, 1), 5, 1, 2)


def _local_channels(design: Architecture) -> Tensor:
    return torch.arange(design.width) < design.width // 2 * design.local_lesions


class Trunk(nn.Module):
    """All that comes before dropout, and so runs once for an image."""

    def __init__(self, design: Architecture, channels: int, *, pretrained: bool) -> None:
        super().__init__()
        self.stages = design.stages
        self.backbone = timm.create_model(
            design.trunk,
            pretrained=pretrained,
            features_only=True,
            in_chans=channels,
            out_indices=range(max(design.stages) + 1),
            drop_path_rate=design.drop_path or None,
        )
        widths = self.backbone.feature_info.channels()  # type: ignore[union-attr, operator]
        self.global_channels = nn.Buffer(~_local_channels(design)[:, None, None], persistent=False)
        self.projections = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(widths[stage]), nn.Linear(widths[stage], design.width))
            for stage in design.stages
        )

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The head's features, and each of the backbone's levels."""
        levels = self.backbone(image)
        features, *coarser = (
            project(levels[stage].permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for stage, project in zip(self.stages, self.projections, strict=True)
        )
        for level in coarser:
            features = features + F.interpolate(
                level * self.global_channels, features.shape[2:], mode="bilinear"
            )
        return F.gelu(features), levels


class Head(nn.Module):
    """Features and a dropout mask to maps and logits."""

    def __init__(self, design: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.design = design
        self.mapped = list(vocabulary.findings if design.class_maps else vocabulary.lesions)
        self.first_lesion = len(self.mapped) - len(vocabulary.lesions)
        self.maps = nn.Linear(design.width, len(self.mapped))
        nn.init.constant_(self.maps.bias, -2)
        self.readable = nn.Buffer(torch.ones_like(self.maps.weight), persistent=False)
        if design.local_lesions:
            self.readable[self.first_lesion :] = _local_channels(design)
        classes = vocabulary.classes
        signs = torch.tensor([[m in c.signs for m in self.mapped] for c in classes.values()])
        own = torch.tensor([[m == name for m in self.mapped] for name in classes])
        self.signs = nn.Buffer(signs, persistent=False)
        self.connected = nn.Buffer(signs | own.any(0), persistent=False)
        self.diagnosis_weight = nn.Parameter(own + signs * 0.1)
        self.diagnosis_bias = nn.Parameter(torch.zeros(len(classes)))

    def forward(self, features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (classes, then lesions) and map logits, for each image or for each mask."""
        # Masking the weights equals masking the channels, and leaves the features uncopied.
        weights = self.maps.weight * self.readable * mask[:, None]
        cells = weights @ features.flatten(2).squeeze(0) + self.maps.bias[:, None]
        pooled = pool(cells, self.design.top_k)
        logits = torch.cat([self._diagnose(pooled), pooled[:, self.first_lesion :]], 1)
        return logits, cells

    def fc_weights(self) -> Tensor:
        """A class's own map can make a sign redundant, but a sign never counts against it."""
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


def pool(cells: Tensor, top_k: int) -> Tensor:
    return cells.topk(min(top_k, cells.shape[-1]), sorted=False).values.mean(-1)


class Network(nn.Module):
    def __init__(self, recipe: Recipe, *, pretrained: bool = False) -> None:
        super().__init__()
        self.normaliser = Normaliser(local_contrast=recipe.network.local_contrast)
        self.trunk = Trunk(recipe.network, len(recipe.preprocessing.mode), pretrained=pretrained)
        self.head = Head(recipe.network, recipe.vocabulary)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """One pass for each normalised image: with dropout in training, without it otherwise."""
        features, _ = self.trunk(image)
        with torch.autocast(image.device.type, enabled=False):
            keep = torch.ones(features.shape[:2], device=image.device)
            mask = F.dropout(keep, self.head.design.dropout, self.training)
            logits, cells = self.head(features.float(), mask)
        return logits, cells


class Encoder(nn.Module):
    """What `trunk.onnx` holds: pixels to the head's features and the gate's summary."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.normaliser, self.trunk = network.normaliser, network.trunk

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features, levels = self.trunk(self.normaliser(pixels))
        last = levels[-1]
        rows, columns = (side // 3 for side in last.shape[2:])
        centre = last[..., rows : last.shape[2] - rows, columns : last.shape[3] - columns]
        # Normalisation hides exposure and colour from the backbone, and the gate needs both.
        grid = pixels[:, ::8, ::8].float() / 255
        colour = [grid.mean((1, 2)), grid.square().mean((1, 2)), grid.sqrt().mean((1, 2))]
        pooled = [level.mean((2, 3)) for level in (*levels, centre)]
        return features, torch.cat([*colour, *pooled], 1)
