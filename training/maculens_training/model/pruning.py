"""A narrower trunk that answers as the trained one does: cut channels, then imitate."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import islice

import torch
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional as F

from maculens.datasets.artefacts import NO_DEADLINE, Deadline, fingerprint
from maculens.datasets.cases import Case
from maculens_training.data.batches import Batch, Batches
from maculens_training.model import checkpoints
from maculens_training.model.channel_choice import measure
from maculens_training.model.distillation import FAINTEST, map_loss
from maculens_training.model.expansions import blocks_of
from maculens_training.model.loop import Fitted, fit
from maculens_training.model.network import Network
from maculens_training.model.processes import process_group


class Imitation(nn.Module):
    """No label is read. The features count too, since dropout and the gate work on those."""

    def __init__(self, network: Network, teachers: Sequence[Network], _: Batches) -> None:
        super().__init__()
        self.network, self.original = network, teachers[0].eval().requires_grad_(False)

    def forward(self, batch: Batch, _: int) -> Tensor:
        images = self.network.normaliser(batch.pixels)
        own, wanted = (each.features_of(images).float() for each in (self.network, self.original))
        (logits, cells), taught = self.network.answer(own), self.original.answer(wanted)
        target = taught[0]
        if scale := self.network.recipe.schedule.second_view:
            other = F.interpolate(images.flip(3), scale_factor=scale, mode="bilinear")
            target = (target + self.original.answer(self.original.features_of(other))[0]) / 2
        loss = 2 * F.mse_loss(own, wanted) / wanted.var()
        loss = loss + F.smooth_l1_loss(logits, target, beta=0.5)
        if not cells.numel():
            return loss
        return loss + map_loss(cells.clamp(min=FAINTEST), taught[1].clamp(min=FAINTEST))


def prune(
    fitted: Fitted,
    cases: list[Case],
    validation: Sequence[Case] = (),
    deadline: Deadline = NO_DEADLINE,
) -> Fitted:
    """As its recipe says. A network that is narrow enough already is left as it is."""
    original, recipe = fitted.network, fitted.network.recipe
    if not (settings := recipe.pruning):
        return fitted
    now = [len(each.conv_pw.weight) for each in blocks_of(original, len(settings.expansions))]
    widths = list(map(min, now, settings.expansions))
    if widths == now:
        return fitted
    design = recipe.network.model_copy(update={"expansions": tuple(widths)})
    narrowed = recipe.model_copy(update={"network": design})
    rounds = [
        narrowed.model_copy(update={"schedule": each, "crops": None, "outlines": None})
        for each in settings.rounds
    ]
    stages, batches = fitted.checkpoint.parent, Batches(cases, rounds[0])
    name = fingerprint(fitted.checkpoint.name, widths, settings.images, settings.rounds[0])
    with process_group() as process:
        with process.first_then_others():
            if not (cut := stages / f"cut-{name}.pt").exists():
                network = _cut(original, widths, batches, settings.images)
                checkpoints.save(cut, {"average": network}, narrowed, 0)
        imitated = Fitted(checkpoints.read_checkpoint(cut, narrowed), cut)
        for each in rounds:
            imitated = fit(
                each,
                cases,
                stages,
                start_from=imitated.network,
                teachers=[deepcopy(original)],
                validation=validation,
                deadline=deadline,
                objective=Imitation,
            )
    imitated.network.recipe = narrowed
    path = stages / f"prune-{fingerprint(imitated.checkpoint.name)}.pt"
    if not path.exists():
        checkpoints.save(path, {"average": imitated.network}, narrowed, 0)
    return Fitted(imitated.network, path)


def _cut(original: Network, widths: list[int], batches: Batches, count: int) -> Network:
    network = deepcopy(original).requires_grad_()
    images = (pixels for step in range(len(batches)) for pixels in batches[step].pixels)
    shown = track(islice(images, count), "Choosing channels", count)
    with torch.enable_grad():
        moments = measure(network, blocks_of(network, len(widths)), shown)
    for each, width in zip(moments, widths, strict=True):
        each.cut_to(width)
    return network
