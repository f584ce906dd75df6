"""The configured PACS, over DICOMweb. Its errors become ours here."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import requests
from dicomweb_client.api import DICOMwebClient
from pydicom import Dataset
from urllib3.exceptions import ReadTimeoutError

from maculens.documents.identity import to_bytes
from maculens.errors import PacsFailed, PacsTimeout, RequestError, StudyNotFound
from maculens.settings import Settings

# It logs URLs, which hold UIDs.
logging.getLogger("dicomweb_client").setLevel(logging.CRITICAL + 1)
TRANSFER_TIMEOUTS = 10  # how many times the timeout one whole reply may take


class Pacs:
    def __init__(self, settings: Settings, request_id: str | None = None) -> None:
        self._settings = settings
        self._session = session = requests.Session()
        # The address comes from the settings alone: no proxy variable, no redirect.
        session.trust_env, session.max_redirects = False, 0
        session.verify = str(settings.pacs_ca) if settings.pacs_ca else True
        session.hooks["response"].append(self._bound)
        if request_id:
            session.headers["X-Request-ID"] = request_id
        if settings.pacs_username:
            password = settings.pacs_password.get_secret_value()
            session.auth = requests.auth.HTTPBasicAuth(
                settings.pacs_username.encode(), password.encode()
            )
        if settings.pacs_token:
            session.headers["Authorization"] = f"Bearer {settings.pacs_token.get_secret_value()}"
        self._client = DICOMwebClient(
            str(settings.pacs_url).rstrip("/"),
            session,
            # Above this size it sends a generator, which a retry would find empty.
            chunk_size=settings.limits.image_bytes,
            permissive_uid=True,
            timeout=settings.pacs_timeout,
        )
        self._client.set_http_retry_params(True, settings.pacs_attempts, 200)

    def close(self) -> None:
        self._session.close()

    def list_study(self, study: str) -> list[Dataset]:
        """Each instance's header. Unlike a search, this is never cut into pages."""
        with _calling(missing_is_404=True):
            listed = self._client.retrieve_study_metadata(study)
            if not listed:
                raise StudyNotFound(_NO_STUDY)
            return [Dataset.from_json({k: v for k, v in d.items() if k in _LISTED}) for d in listed]

    def fetch(self, study: str, listed: Dataset) -> bytes:
        with _calling():
            series, instance = listed.SeriesInstanceUID, listed.SOPInstanceUID
            return to_bytes(self._client.retrieve_instance(study, series, instance))

    def store(self, results: list[Dataset]) -> None:
        with _calling():
            receipt = self._client.store_instances(results)
            stored = {i.ReferencedSOPInstanceUID for i in receipt.get("ReferencedSOPSequence", [])}
        if not stored >= {result.SOPInstanceUID for result in results}:
            raise PacsFailed("The PACS did not confirm that it stored the results. Try again.")

    def _bound(self, response: requests.Response, **_: Any) -> None:
        """requests limits neither the size of a reply nor the time that the whole of it takes."""
        chunks = response.iter_content(1 << 20)
        deadline = monotonic() + TRANSFER_TIMEOUTS * self._settings.pacs_timeout
        limits = self._settings.limits

        def bounded(*_: Any, **__: Any) -> Iterator[bytes]:
            size = 0
            for chunk in chunks:
                size += len(chunk)
                limits.check_bytes(size, volume=True)
                if monotonic() > deadline:
                    raise requests.Timeout
                yield chunk

        response.iter_content = bounded  # type: ignore[method-assign]
        response.content  # noqa: B018 (reads and keeps the body)
        del response.iter_content


_NO_STUDY = "The PACS has no study with this UID."
# SOP Class UID, SOP Instance UID, Manufacturer, Series Instance UID
_LISTED = ("00080016", "00080018", "00080070", "0020000E")


@contextmanager
def _calling(*, missing_is_404: bool = False) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except requests.HTTPError as error:
        status = getattr(error.response, "status_code", None)
        if status == 404 and missing_is_404:
            raise StudyNotFound(_NO_STUDY) from None
        raise PacsFailed(
            f"The PACS answered {status}. Check its address and credentials."
        ) from None
    except requests.exceptions.SSLError:
        raise PacsFailed("The PACS's certificate is not trusted. Set MACULENS_PACS_CA.") from None
    except Exception as error:  # a connection that broke, or a reply that is not DICOMweb
        # requests reports a timeout within the body as a connection error.
        if isinstance(error, requests.Timeout) or isinstance(error.__context__, ReadTimeoutError):
            raise PacsTimeout("The PACS did not answer in time. Try again.") from None
        raise PacsFailed(
            "The PACS cannot be reached, or its reply is unusable. Try again."
        ) from None
