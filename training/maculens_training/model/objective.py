"""One step's loss, from a batch as it was read."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from maculens_training.data.batches import Batch, Batches
from maculens_training.data.crops import cut_crops
from maculens_training.model.distillation import Teachers
from maculens_training.model.loss import binary_loss, image_loss, outline_loss
from maculens_training.model.network import Network

LABELS_BESIDE_TEACHERS = 0.3


class Objective(nn.Module):
    def __init__(self, network: Network, teachers: Teachers | None, outlined: list[str]) -> None:
        super().__init__()
        self.network, self.teachers = network, teachers
        self._outlined = [
            network.head.mapped.index(n) for n in outlined if n in network.head.mapped
        ]

    def forward(self, batch: Batch, step: int) -> Tensor:
        network, recipe = self.network, self.network.recipe
        pixels, labels = batch.pixels, batch.labels
        if self.teachers:
            pixels, labels = _blend(pixels, labels, recipe.schedule.blends)
        logits, cells = network(network.normaliser(pixels))
        loss = image_loss(logits, cells, labels, recipe)
        if self.teachers:
            loss = LABELS_BESIDE_TEACHERS * loss + self.teachers(pixels, logits, cells, step)
        if (outlines := recipe.outlines) and len(batch.crop_sources):
            maps = network(network.normaliser(batch.crop_sources))[1][:, self._outlined]
            loss = loss + outlines.weight * outline_loss(maps, batch.crop_masks, batch.crop_known)
        if (crops := recipe.crops) and len(batch.crop_sources):
            cut, labels = cut_crops(
                network.normaliser(batch.crop_sources),
                batch.crop_masks,
                batch.crop_known,
                crops.size_at(step),
                max(crops.count // crops.sources, 1),
            )
            # Crops are no sample of whole images, so batch normalisation must not learn from them.
            network.keep_statistics(True)
            highest = network(cut)[1][:, self._outlined].amax(2)
            network.keep_statistics(recipe.schedule.frozen_statistics)
            share = len(self._outlined) / len(recipe.vocabulary.lesions)
            loss = loss + crops.weight * share * binary_loss(highest, labels)
        return loss


def objective_for(network: Network, teachers: Sequence[Network], batches: Batches) -> Objective:
    taught = Teachers([*teachers], network, batches.cases) if teachers else None
    return Objective(network, taught, batches.outlined)


def _blend(pixels: Tensor, labels: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Overlay that share of the images with their neighbours. Only a teacher can label those."""
    chosen, amount = torch.rand(2, len(pixels), 1, 1, 1, device=pixels.device)
    mixed = torch.lerp(pixels.float(), pixels.roll(1, 0).float(), amount / 2 * (chosen < share))
    return mixed.round().byte(), labels.masked_fill(chosen[:, 0, 0] < share, math.nan)
