"""What the labels say of an eye as a whole."""

import numpy as np
from numpy.typing import NDArray

from maculens.bundle.sampling import Scores
from maculens.bundle.vocabulary import NORMAL, Vocabulary


def eye_groups(labels: Scores, vocabulary: Vocabulary) -> dict[str, NDArray[np.bool_]]:
    """Which images have a named disease, which any abnormality, and which are known normal."""
    classes = labels[:, : len(vocabulary.classes)]
    diseases = np.array([name != NORMAL for name in vocabulary.classes])
    named = diseases & [not label.catch_all for label in vocabulary.classes.values()]
    return {
        "disease": (classes[:, named] == 1).any(1),
        "abnormal": (classes[:, diseases] == 1).any(1),
        "normal": (classes[:, diseases] == 0).all(1),
    }
