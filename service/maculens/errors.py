"""Every error that Maculens raises on purpose.

MaculensError
    RequestError            one request failed; each kind has an HTTP status and a stable code
    BundleError             a model bundle cannot be served
    DeviceError             the runtime or the device asked for cannot be had
    LabelError              a label table cannot be used
    OutputError             a results file cannot be resumed
    OutOfTime               a run stopped at the time that it was given
    TrainingError           a recipe, checkpoint or export is at fault

No message quotes an upload's name or content, since either may identify a patient.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

M = TypeVar("M", bound=BaseModel)


def describe(faults: Iterable[Mapping[str, Any]]) -> str:
    """pydantic's list of faults as one line, without the values that it would quote."""
    return "; ".join(
        ": ".join(filter(None, (".".join(map(str, fault["loc"])), fault["msg"])))
        for fault in faults
    )


def valid_options(kind: type[M], given: Mapping[str, Any]) -> M:
    try:
        return kind.model_validate(dict(given))
    except ValidationError as error:
        raise InvalidOption(describe(error.errors())) from None


class MaculensError(Exception):
    """The base of the tree."""


class RequestError(MaculensError):
    status = 422
    code: str


class EmptyUpload(RequestError):
    code = "empty_upload"


class MalformedUpload(RequestError):
    code = "malformed_upload"


class NotAnImage(RequestError):
    status = 415
    code = "not_an_image"


class DamagedImage(RequestError):
    code = "damaged_image"


class UnsupportedEncoding(RequestError):
    status = 415
    code = "unsupported_encoding"


class UnreadableFile(RequestError):
    code = "unreadable_file"


class NoPixels(RequestError):
    status = 415
    code = "no_pixels"


class OwnResult(RequestError):
    status = 415
    code = "own_result"


class NoDicomReport(RequestError):
    status = 406
    code = "no_dicom_report"


class NotAcceptable(RequestError):
    status = 406
    code = "not_acceptable"


class Unauthorized(RequestError):
    status = 401
    code = "unauthorized"
    headers = MappingProxyType({"WWW-Authenticate": "Bearer"})


class UploadTooLarge(RequestError):
    status = 413
    code = "upload_too_large"


class ImageTooLarge(RequestError):
    status = 413
    code = "image_too_large"


class InvalidOption(RequestError):
    code = "invalid_option"


class UnknownModel(RequestError):
    status = 404
    code = "unknown_model"


class SlowUpload(RequestError):
    status = 408
    code = "slow_upload"


class ClientGone(MaculensError):
    """Nobody waits for the answer. Not a RequestError, so that it ends a whole batch or study."""


class Overloaded(RequestError):
    status = 503
    code = "overloaded"
    headers = MappingProxyType({"Retry-After": "1"})


class PacsNotConfigured(RequestError):
    status = 501
    code = "pacs_not_configured"


class ModelMissing(RequestError):
    status = 503
    code = "model_missing"


class StudyNotFound(RequestError):
    status = 404
    code = "study_not_found"


class PacsFailed(RequestError):
    status = 502
    code = "pacs_failed"


class PacsBusy(RequestError):
    status = 503
    code = "pacs_busy"

    def __init__(self, seconds: float) -> None:
        super().__init__("The PACS is busy. Try again after the time in Retry-After.")
        self.seconds, self.headers = seconds, {"Retry-After": f"{seconds:.0f}"}


class PacsTimeout(RequestError):
    status = 504
    code = "pacs_timeout"


class OutOfTime(MaculensError):
    """The minutes that a run was given are up. What it has done so far is saved."""


class BundleError(MaculensError):
    pass


class DeviceError(MaculensError):
    pass


class LabelError(MaculensError):
    pass


class OutputError(MaculensError):
    pass


class TrainingError(MaculensError):
    pass
