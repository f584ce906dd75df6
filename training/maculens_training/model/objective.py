"""One step's loss, from a batch as it was read."""

from torch import Tensor, nn

from maculens_training.data.augmentation import augment, blend
from maculens_training.data.batches import Batch
from maculens_training.data.crops import cut_crops
from maculens_training.model.distillation import Teachers
from maculens_training.model.loss import crop_loss, image_loss
from maculens_training.model.network import Network

LABELS_BESIDE_TEACHERS = 0.3


class Objective(nn.Module):
    def __init__(self, network: Network, teachers: Teachers | None) -> None:
        super().__init__()
        self.network, self.teachers = network, teachers

    def forward(self, batch: Batch, step: int) -> Tensor:
        network, recipe = self.network, self.network.recipe
        pixels, labels = augment(batch.pixels, recipe.augmentation)[0], batch.labels
        if self.teachers:
            pixels, labels = blend(pixels, labels, recipe.schedule.blends)
        logits, cells = network(network.normaliser(pixels))
        loss = image_loss(logits, cells, labels, recipe)
        if self.teachers:
            loss = LABELS_BESIDE_TEACHERS * loss + self.teachers(pixels, logits, cells, step)
        if (crops := recipe.crops) and len(batch.crop_sources):
            sources, masks = augment(batch.crop_sources, recipe.augmentation, batch.crop_masks)
            cut, labels = cut_crops(
                network.normaliser(sources),
                masks,
                batch.crop_known,
                crops.size_at(step),
                max(crops.count // crops.sources, 1),
            )
            loss = loss + crops.weight * crop_loss(self._without_statistics(cut), labels)
        return loss

    def _without_statistics(self, crops: Tensor) -> Tensor:
        """Crops are no sample of whole images, so batch normalisation must not learn from them."""
        layers = [layer for layer in self.network.modules() if isinstance(layer, nn.BatchNorm2d)]
        for layer in layers:
            layer.eval()
        cells: Tensor = self.network(crops)[1]
        for layer in layers:
            layer.train()
        return cells
