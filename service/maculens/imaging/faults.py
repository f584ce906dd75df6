"""Where a decoder's errors become ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from maculens.errors import DamagedImage, RequestError
from maculens.imaging.source import Limits


@contextmanager
def decoding(limits: Limits | None = None) -> Iterator[None]:
    """Decoders raise almost anything on a damaged file, and their messages may quote it."""
    try:
        yield
    except (RequestError, ImportError):
        raise
    except Image.DecompressionBombError:
        raise (limits or Limits()).too_many_pixels() from None
    except Exception:
        raise DamagedImage("The image is truncated or damaged. Export it again.") from None
