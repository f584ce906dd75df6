"""The A+L loss: diagnosis plus lesions, from image-level labels, with blanks left out."""

import math

from torch import Tensor
from torch.nn import functional as F

from maculens_training.model.heads import pool
from maculens_training.recipes.schema import Recipe

CELLS_BESIDE_PEAK = 20  # few cells are lesion, so their mean loss is small


def image_loss(logits: Tensor, cells: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    schedule, design, count = recipe.schedule, recipe.network, len(recipe.vocabulary.classes)
    weights = labels.new_tensor([schedule.emphasis.get(n, 1) for n in recipe.vocabulary.findings])
    wrong = schedule.wrong_labels

    def of_classes(scores: Tensor) -> Tensor:
        return binary_loss(scores, labels[:, :count], schedule.smoothing, weights[:count], wrong)

    def of_lesions(scores: Tensor, smoothing: float = 0) -> Tensor:
        return binary_loss(scores, labels[:, count:], smoothing, weights[count:], wrong)

    if recipe.vocabulary.exclusive:
        loss = exclusive_loss(logits[:, :count], labels[:, :count], schedule.smoothing)
    else:
        loss = 2 * of_classes(logits[:, :count])
    loss = loss + 2 * of_lesions(logits[:, count:], schedule.lesion_smoothing)
    lesion_cells = cells[:, cells.shape[1] - labels.shape[1] + count :]
    # These keep a map's values probabilities of its finding, whatever later layers learn.
    if design.class_maps:
        loss = loss + 0.5 * of_classes(pool(cells[:, :count], design.top_k))
    if design.context:
        loss = loss + of_lesions(pool(lesion_cells, design.top_k))
    if schedule.spread_k:
        loss = loss + 0.5 * of_lesions(pool(lesion_cells, schedule.spread_k))
    return loss


def outline_loss(cells: Tensor, masks: Tensor, known: Tensor) -> Tensor:
    """Each cell says whether the mask touches it, and the highest is to be one that it does."""
    stride = round((masks[0, 0].numel() / cells.shape[2]) ** 0.5)
    touched = F.max_pool2d(masks.float(), stride, ceil_mode=True).flatten(2)
    each = binary_loss(cells, touched.masked_fill(~known[..., None], math.nan))
    missed = -cells.log_softmax(2).masked_fill(touched == 0, -1e4).logsumexp(2)
    return CELLS_BESIDE_PEAK * each + (missed * touched.amax(2)).mean()


def exclusive_loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy. Where some classes are blank, the image is of any one of those.

    A fraction beside the blanks makes that class possible too, and leans that far towards it.
    """
    blank = labels.isnan()
    partial = blank.any(1)
    whole = F.cross_entropy(
        logits, labels.nan_to_num(), reduction="none", label_smoothing=smoothing
    )
    possible = blank | (labels > 0) | ~partial[:, None]
    any_one = -logits.log_softmax(1).masked_fill(~possible, -1e4).logsumexp(1)
    leaning = F.cross_entropy(logits, labels.nan_to_num(), reduction="none")
    return (whole.where(~partial, any_one + leaning) * ~blank.all(1)).mean()


def binary_loss(
    logits: Tensor,
    labels: Tensor,
    smoothing: float = 0,
    weights: Tensor | None = None,
    wrong: float = 0,
) -> Tensor:
    """Cross-entropy to which an unknown label (NaN) adds nothing.

    If a share of labels is `wrong`, no label is ever less likely than that, whatever the logit.
    """
    if wrong:
        logits = (wrong + (1 - 2 * wrong) * logits.sigmoid()).logit()
    targets = labels.nan_to_num() * (1 - smoothing) + smoothing / 2
    each = F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="none")
    return (each * ~labels.isnan()).sum() / max(labels.numel(), 1)
