"""An opened file, whatever its format, and the pictures in it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maculens.errors import ImageTooLarge, UploadTooLarge
from maculens.imaging.header import Header

Pixels = NDArray[np.uint8]
Box = tuple[int, int, int, int]
BYTES_PER_PIXEL = 8  # while it is decoded: its colours, alpha, and a copy


@dataclass(frozen=True)
class Refusal:
    """Why a picture gets no diagnosis, and what to do about it."""

    cause: str
    status: Literal["ungradable", "unsupported"]
    detail: str
    refer: bool = False
    """A retake would not help."""
    only_of_a_retina: bool = False
    """It gives way if the gate finds that the picture is of something else."""
    unless_referred: bool = False
    """It may be a disease's own doing, so it only stops the picture from being cleared."""


@dataclass(frozen=True, eq=False)
class Picture:
    """Upright grey or RGB pixels, perhaps reduced, and the size that they have in the original."""

    pixels: Pixels
    width: int
    height: int
    enlarge: Callable[[int], "Picture"] | None = None
    """For one that is reduced: gives it again, with at least this short side."""
    origin: tuple[int, int] = (0, 0)
    """Where it stands in the original, if it was cut from a larger picture."""
    refusal: Refusal | None = None
    """A fault that is plain before any model runs."""

    @cached_property
    def image(self) -> Image.Image:
        return Image.fromarray(self.pixels)


@dataclass(frozen=True)
class Source:
    """Only the header has been read. `frames` decodes one picture at a time."""

    parts: tuple[bytes, ...]
    """The file, or each of the files that hold one volume."""
    width: int
    height: int
    count: int
    frames: Callable[[], Iterator[Picture]]
    decoded_pixels: int
    """For each frame: fewer than it has, where a JPEG can be decoded at a reduced scale."""
    header: Header = Header()  # noqa: RUF009 (it is frozen)

    @property
    def work(self) -> int:
        """Roughly the cost in ordinary images: one for each frame, or for each megapixel."""
        return self.count * max(self.decoded_pixels // 1_000_000, 1)

    def memory(self, at_once: int) -> int:
        """Roughly the bytes that decoding takes, with this many frames in hand."""
        return min(self.count, at_once) * self.decoded_pixels * BYTES_PER_PIXEL


@dataclass(frozen=True)
class Limits:
    image_bytes: int = 100_000_000
    image_pixels: int = 64_000_000
    volume_bytes: int = 1_000_000_000
    """Also the most pixels in a volume, so that compression cannot carry more work past it."""
    frames: int = 2048
    decoding_bytes: int = 512_000_000
    """The memory that large pictures may take together while they are decoded."""

    def check_bytes(self, size: int, *, volume: bool) -> None:
        if size > (self.volume_bytes if volume else self.image_bytes):
            raise UploadTooLarge(
                f"The upload is too large: the limit is {self.image_bytes / 1e6:g} MB for a "
                f"picture, and {self.volume_bytes / 1e6:g} MB for a volume, batch or study."
            )

    def check_pixels(self, width: int, height: int, count: int = 1) -> None:
        if width * height > self.image_pixels:
            raise self.too_many_pixels()
        if count > self.frames or (count > 1 and width * height * count > self.volume_bytes):
            raise ImageTooLarge(
                f"The volume has more than {self.frames} frames or "
                f"{self.volume_bytes / 1e6:g} megapixels in all. Send a smaller one."
            )

    def too_many_pixels(self) -> ImageTooLarge:
        return ImageTooLarge(
            f"The image has more than {self.image_pixels / 1e6:g} megapixels. Send a smaller one."
        )
