"""What the labels say of an eye as a whole."""

import numpy as np
from numpy.typing import NDArray

from maculens.bundle.vocabulary import NORMAL, Vocabulary
from maculens.datasets.cases import Case


def eye_groups(cases: list[Case], vocabulary: Vocabulary) -> dict[str, NDArray[np.bool_]]:
    """Which images have a named disease, which any abnormality, and which are healthy.

    A screening programme grades only what it looks for, so healthy means that something was
    looked for and nothing found, in a picture that was not rejected.
    """
    labels = np.array([case.labels for case in cases])
    classes = labels[:, : len(vocabulary.classes)]
    diseases = np.array([name != NORMAL for name in vocabulary.classes])
    named = diseases & [not label.catch_all for label in vocabulary.classes.values()]
    clear = ~(labels[:, [name != NORMAL for name in vocabulary.findings]] == 1).any(1)
    if vocabulary.exclusive and NORMAL in vocabulary.classes:
        clear &= classes[:, ~diseases][:, 0] == 1
    accepted = [case.cells.get("quality", "").lower() != "reject" for case in cases]
    return {
        "disease": (classes[:, named] == 1).any(1),
        "abnormal": (classes[:, diseases] == 1).any(1),
        "normal": (classes[:, diseases] == 0).any(1) & clear & accepted,
    }
