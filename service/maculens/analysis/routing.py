"""Which kind of model a picture is for, decided before any trunk runs."""

import numpy as np
from PIL import Image

from maculens.bundle.vocabulary import Modality


def apparent_modality(image: Image.Image) -> Modality:
    """A colour picture can only be a fundus photograph, and a grey one only a B-scan.

    Whether it is a retina at all is left to the bundle's gate.
    """
    if image.mode == "L":
        return "oct"
    sample = np.asarray(image.resize((48, 48), Image.Resampling.NEAREST), np.int16).reshape(-1, 3)
    level, chroma = sample.max(1), np.ptp(sample, axis=1)
    content = (level > 12) & (sample.min(1) < 245)  # neither black nor white margin
    coloured = content & (chroma > 4 + level // 16)
    if content.mean() < 0.01:  # a failed exposure, which the fundus gate can name
        return "fundus"
    return "fundus" if coloured.sum() > 0.3 * content.sum() else "oct"
