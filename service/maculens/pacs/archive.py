"""An archive that speaks only C-STORE, to which the watcher sends each report first."""

import io

from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom.ae import ApplicationEntity

from maculens.documents.dicom_file import DicomFile
from maculens.errors import PacsFailed
from maculens.settings import Settings

_ACCEPTED = (0, 0x0111, 0xB000, 0xB006, 0xB007)  # stored, held already, and PS3.4 B.2.3's warnings


def send_to_archive(settings: Settings, files: list[DicomFile]) -> None:
    assert settings.archive_host and settings.archive_aet
    sender = ApplicationEntity("MACULENS")
    sender.connection_timeout = sender.acse_timeout = sender.dimse_timeout = settings.pacs_timeout
    for sop_class in {file.sop_class for file in files}:
        sender.add_requested_context(sop_class, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
    try:
        link = sender.associate(
            settings.archive_host, settings.archive_port, ae_title=settings.archive_aet
        )
        try:
            for file in files:
                if link.send_c_store(dcmread(io.BytesIO(file.data))).get("Status") not in _ACCEPTED:
                    raise PacsFailed("The archive did not store a result.")
        finally:
            link.release()
    except (RuntimeError, OSError):
        raise PacsFailed("The archive cannot be reached, or refuses the association.") from None
    except ValueError:
        raise PacsFailed("The archive must accept SR, PDF and Secondary Capture objects.") from None
