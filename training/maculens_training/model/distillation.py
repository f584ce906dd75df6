"""Learning from teachers: their logits, and the maps of those whose maps can be trusted."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maculens.datasets.cases import Case
from maculens.errors import TrainingError
from maculens_training.model.network import Network

TILED = 0.7  # the share of a present lesion's map that comes from tiles
FAINTEST = -9.0  # logits below this all mean "nothing here"


class Teachers(nn.Module):
    """Each teacher takes a part of each batch, so the student tends to their mean."""

    def __init__(self, teachers: list[Network], student: Network, cases: list[Case]) -> None:
        super().__init__()
        self.vocabulary = student.recipe.vocabulary
        for teacher in teachers:
            if list(teacher.recipe.vocabulary.findings) != list(self.vocabulary.findings):
                raise TrainingError("A teacher has other findings than this recipe and table.")
        self.teachers = teachers
        self._registered = nn.ModuleList(teachers).requires_grad_(False)
        # A teacher that saw no crops may put its evidence anywhere, as a transformer does.
        local = [teacher for teacher in teachers if teacher.recipe.crops] or teachers
        self.mapping = [t for t in local if t.head.mapped == student.head.mapped and t.head.mapped]
        outlined = {name for case in cases for name in case.masks}
        self.outlined = nn.Buffer(torch.tensor([name in outlined for name in student.head.mapped]))

    def forward(self, pixels: Tensor, logits: Tensor, cells: Tensor, step: int) -> Tensor:
        parts = (tensor.tensor_split(len(self.teachers)) for tensor in (pixels, logits, cells))
        answers, maps = [], []
        for teacher, own_pixels, own_logits, own_cells in zip(self.teachers, *parts, strict=True):
            images = teacher.normaliser(own_pixels)
            taught_logits, taught_cells = teacher.eval()(images)
            answers.append(F.smooth_l1_loss(self._level(own_logits), self._level(taught_logits)))
            if teacher in self.mapping:
                if crops := teacher.recipe.crops:
                    tiled = tiled_cells(teacher, images, crops.size_at(step), taught_cells.shape[2])
                    present = taught_logits[:, -len(self.outlined) :].sigmoid() * self.outlined
                    taught_cells = torch.lerp(taught_cells, tiled, TILED * present[..., None])
                maps.append(map_loss(own_cells, taught_cells.clamp(min=FAINTEST)))
        loss = 1.5 * torch.stack(answers).mean()
        return loss + torch.stack(maps).mean() if maps else loss

    def _level(self, logits: Tensor) -> Tensor:
        """A softmax sees only the differences between its classes."""
        exclusive, rest = logits.tensor_split([self.vocabulary.exclusive_count], 1)
        return torch.cat([exclusive - exclusive.mean(1, keepdim=True), rest], 1)


def tiled_cells(network: Network, images: Tensor, size: int, cells: int) -> Tensor:
    """Maps put together from tiles, each read alone, on a grid at a random offset.

    Shown a whole image, a network marks one clear lesion and the tissue around it. Shown a tile,
    it has to find what that tile holds.
    """
    height, width = images.shape[2:]
    stride = round((height * width / cells) ** 0.5)
    top, left = (int(offset) * stride for offset in torch.randint(size // stride, (2,)))
    right, bottom = size - left + -width % size, size - top + -height % size
    padded = F.pad(images, (left, right, top, bottom), "replicate")
    tiles = padded.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
    read: Tensor = network(tiles.flatten(0, 2))[1]
    read = read.reshape(*tiles.shape[:3], -1, size // stride, size // stride)
    whole = (
        read.permute(0, 3, 1, 4, 2, 5)
        .flatten(4)
        .flatten(2, 3)[..., top // stride :, left // stride :]
    )
    return whole[..., : height // stride, : width // stride].flatten(2)


def map_loss(cells: Tensor, taught: Tensor) -> Tensor:
    """Closest where either network sees something."""
    if cells.shape != taught.shape:
        raise TrainingError("A teacher's maps have another size than this recipe's.")
    weights = torch.maximum(cells.detach(), taught).sigmoid() + 0.05
    return (F.smooth_l1_loss(cells, taught, reduction="none") * weights).sum() / weights.sum()
