"""An opened file, whatever its format, and the pictures in it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from PIL import Image

from maculens.errors import ImageTooLarge, UploadTooLarge

if TYPE_CHECKING:
    from pydicom import Dataset


@dataclass(frozen=True)
class Picture:
    """An upright image in mode L or RGB, and the size of the original."""

    image: Image.Image
    width: int
    height: int
    enlarge: Callable[[int], "Picture"] | None = None
    """For a JPEG decoded at a reduced scale: decodes it again to at least this short side."""


@dataclass(frozen=True)
class Source:
    """Only the header has been read. `frames` decodes one picture at a time."""

    data: bytes
    width: int
    height: int
    count: int
    frames: Callable[[], Iterator[Picture]]
    decoded_pixels: int
    """For each frame: fewer than it has, where a JPEG can be decoded at a reduced scale."""
    header: "Dataset | None" = None
    laterality: Literal["L", "R"] | None = None
    modality: Literal["fundus", "oct"] | None = None
    unsupported: str | None = None
    """Why the DICOM tags rule out a diagnosis, if they do."""

    @property
    def work(self) -> int:
        """Roughly the cost in ordinary images: one for each frame, or for each megapixel."""
        return self.count * max(self.decoded_pixels // 1_000_000, 1)


@dataclass(frozen=True)
class Limits:
    image_bytes: int = 100_000_000
    image_pixels: int = 64_000_000
    volume_bytes: int = 1_000_000_000
    """Also the most pixels in a volume, so that compression cannot carry more work past it."""
    frames: int = 2048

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
