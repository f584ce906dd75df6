"""The A+L loss: diagnosis plus lesions, from image-level labels, with blanks left out."""

from torch import Tensor
from torch.nn import functional as F

from maculens_training.model.heads import pool
from maculens_training.recipes.schema import Recipe


def image_loss(logits: Tensor, cells: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    count, smoothing = len(recipe.vocabulary.classes), recipe.schedule.smoothing
    classes, lesions = labels[:, :count], labels[:, count:]
    if recipe.vocabulary.exclusive:
        known = ~classes.isnan().any(1)
        each = F.cross_entropy(
            logits[:, :count], classes.nan_to_num(), reduction="none", label_smoothing=smoothing
        )
        loss = (each * known).mean()
    else:
        loss = 2 * binary_loss(logits[:, :count], classes, smoothing)
    if recipe.network.class_maps:
        # Keeps a class map's values probabilities of that class, whatever the FC layer learns.
        pooled = pool(cells[:, :count], recipe.network.top_k)
        loss = loss + 0.5 * binary_loss(pooled, classes, smoothing)
    loss = loss + 2 * binary_loss(logits[:, count:], lesions, recipe.schedule.lesion_smoothing)
    if recipe.schedule.spread_k:
        spread = pool(cells[:, cells.shape[1] - lesions.shape[1] :], recipe.schedule.spread_k)
        loss = loss + 0.5 * binary_loss(spread, lesions)
    return loss


def binary_loss(logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    """Cross-entropy to which an unknown label (NaN) adds nothing."""
    targets = labels.nan_to_num() * (1 - smoothing) + smoothing / 2
    each = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (each * ~labels.isnan()).sum() / max(labels.numel(), 1)


def crop_loss(cells: Tensor, labels: Tensor) -> Tensor:
    """A crop holds a lesion if any one of its few cells does."""
    lesions = cells[:, cells.shape[1] - labels.shape[1] :].amax(2)
    return binary_loss(lesions, labels)
