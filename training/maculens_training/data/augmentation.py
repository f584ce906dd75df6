"""Random changes that imitate other cameras, scanners and exports, and keep the labels true.

They work on whole batches, on the device that trains: a GPU outruns any number of cores.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from maculens_training.recipes.schema import Augmentation


def augment(
    pixels: Tensor, settings: Augmentation, masks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Change bytes (batch, height, width, channels), and move their masks (batch, lesions, ...)."""
    images = pixels.permute(0, 3, 1, 2) / 255
    images = _sometimes(_replace_symbol, images, settings.effects.get("symbol", 0))
    grid = _random_grid(images, settings)
    images = F.grid_sample(images, grid, align_corners=False)
    if masks is None:
        masks = torch.empty(0)
    else:
        masks = F.grid_sample(masks.float(), grid, align_corners=False) > 0.38
    for name, effect in _EFFECTS.items():
        images = _sometimes(effect, images, settings.effects.get(name, 0))  # type: ignore[call-overload]
    return (images * 255).round().byte().permute(0, 2, 3, 1).contiguous(), masks


def blend(pixels: Tensor, labels: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Overlay that share of the images with their neighbours. Only a teacher can label those."""
    chosen = torch.rand(len(pixels), 1, 1, 1, device=pixels.device) < share
    mixed = torch.lerp(pixels.float(), pixels.roll(1, 0).float(), _uniform(pixels, 0, 0.5) * chosen)
    return mixed.round().byte(), labels.masked_fill(chosen[:, 0, 0], math.nan)


def _sometimes(effect: Callable[[Tensor], Tensor], images: Tensor, chance: float) -> Tensor:
    (chosen,) = (torch.rand(len(images)) < chance).nonzero(as_tuple=True)
    if len(chosen):
        chosen = chosen.to(images.device, non_blocking=True)
        images[chosen] = effect(images[chosen]).clamp(0, 1)
    return images


def _uniform(images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    return torch.empty(len(images), channels, 1, 1, device=images.device).uniform_(low, high)


def _around_zero(images: Tensor, reach: float, channels: int = 1) -> Tensor:
    return _uniform(images, -reach, reach, channels)


def _coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """The x of each column and the y of each row, from -1 to 1."""
    y, x = ((2 * torch.arange(n, device=images.device) + 1) / n - 1 for n in images.shape[2:])
    return x, y[:, None]


def _random_grid(images: Tensor, settings: Augmentation) -> Tensor:
    """Where each pixel comes from."""
    x, y = _coordinates(images)
    aspect = images.shape[2] / images.shape[3]
    # A longer or shorter eye curves a B-scan.
    bent = _uniform(images, 0, 1) < settings.effects.get("bend", 0)
    y = y + bent * _around_zero(images, 0.3) * (x**2 - 0.4)
    zoom = _around_zero(images, settings.zoom)
    x = x * _around_zero(images, 1).sign() * zoom.exp()
    y = y * aspect * (zoom + _around_zero(images, settings.stretch)).exp()
    if settings.vertical_flip:
        y = y * _around_zero(images, 1).sign()
    x = x + y * _around_zero(images, settings.shear)
    angle = _around_zero(images, math.radians(settings.rotation))
    turned = x * angle.cos() - y * angle.sin(), (x * angle.sin() + y * angle.cos()) / aspect
    return torch.stack([t + _around_zero(images, 2 * settings.shift) for t in turned], -1)[:, 0]


def _replace_symbol(images: Tensor) -> Tensor:
    """Swap the scan-direction symbol, which gives away the protocol, for a random one or none."""
    height, width = images.shape[2:]
    corner = images[..., int(height * 0.72) :, : int(width * 0.19)]
    opened = F.max_pool2d(-F.max_pool2d(-corner, 3, 1, 1), 3, 1, 1)
    x, y = _coordinates(corner)
    x, y, radius = x * corner.shape[3] / 2, y * corner.shape[2] / 2, height * 0.065
    angle = _uniform(images, 0, math.pi)
    upright = (angle / (math.pi / 2)).round() * (math.pi / 2)
    angle = torch.where(_uniform(images, 0, 3) < 2, upright, angle)
    box = (torch.maximum(x.abs(), y.abs()) - radius).abs() <= 0.5
    line = ((x * angle.sin() - y * angle.cos()).abs() <= 0.5) & (x.hypot(y) < 1.3 * radius)
    drawn = (box | line) & (_uniform(images, 0, 1) < 0.6)
    corner[:] = torch.where(drawn, _uniform(images, 0.27, 0.8), opened)
    return images


def _colour(images: Tensor) -> Tensor:
    return torch.lerp(images.mean(1, keepdim=True), images, _uniform(images, 0.6, 1.35))


def _shading(images: Tensor) -> Tensor:
    field = F.interpolate(
        torch.rand(len(images), 1, 4, 4, device=images.device), images.shape[2:], mode="bicubic"
    )
    return images * (1 - _uniform(images, 0.1, 0.5) * field)


def _tone(images: Tensor) -> Tensor:
    channels = images.shape[1]
    gamma = _around_zero(images, 0.35) + _around_zero(images, 0.12, channels)
    gain = _uniform(images, -0.3, 0.15) + _around_zero(images, 0.15, channels)
    return gain.exp() * images ** gamma.exp()


def _tint(images: Tensor) -> Tensor:
    """A far gentler `tone`."""
    return images * (1 + _around_zero(images, 0.1) + _around_zero(images, 0.04, images.shape[1]))


def _noise(images: Tensor) -> Tensor:
    # Speckle is strong in a B-scan, and sensor noise weak in a photograph.
    strength = _uniform(images, 0, 16 if images.shape[1] == 1 else 3) / 255
    return images + strength * torch.randn_like(images)


def _aperture(images: Tensor) -> Tensor:
    """A narrower field of view, cut at the top and bottom as many sensors cut it."""
    x, y = _coordinates(images)
    radius = 1 - _uniform(images, 0, 0.08)
    return images * ((x / radius).hypot(y / (radius + _uniform(images, 0, 0.2))) <= 1)


def _resolution(images: Tensor) -> Tensor:
    """Another sensor size, sharpening and JPEG quality."""
    scale = float(torch.empty(()).uniform_(0.55, 1.1))
    size = [max(round(side * scale / 8), 1) * 8 for side in images.shape[2:]]
    small = F.interpolate(images, size, mode="bilinear", antialias=True)
    smooth = F.avg_pool2d(small, 3, 1, 1, count_include_pad=False)
    sharpened = torch.lerp(smooth, small, _uniform(images, 0.6, 2.2))
    return F.interpolate(_compress(sharpened), images.shape[2:], mode="bicubic")


def _compress(images: Tensor) -> Tensor:
    """Round each block's cosine spectrum, the more coarsely the finer the detail, as JPEG does."""
    index = torch.arange(8, device=images.device)
    basis = torch.cos(math.pi / 16 * index[:, None] * (2 * index + 1))
    basis = F.normalize(basis, dim=1)
    blocks = images.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    steps = _uniform(images, 0.1, 0.7)[..., None, None] * (8 + 7 * (index + index[:, None])) / 255
    spectra = (basis @ blocks @ basis.T / steps).round() * steps
    rounded: Tensor = basis.T @ spectra @ basis
    return rounded.transpose(3, 4).reshape(images.shape)


_EFFECTS: dict[str, Callable[[Tensor], Tensor]] = {
    "colour": _colour,
    "shading": _shading,
    "tone": _tone,
    "tint": _tint,
    "noise": _noise,
    "aperture": _aperture,
    "resolution": _resolution,
}
