"""DICOM files as sources of pictures."""

import logging
import warnings

from pydicom import config

from maculens.imaging.dicom.opening import open_dicom, read_header

__all__ = ["open_dicom", "read_header"]

# pydicom quotes the values that it dislikes, and those are patients' names and ids.
config.settings.reading_validation_mode = config.IGNORE
config.settings.writing_validation_mode = config.IGNORE
logging.getLogger("pydicom").disabled = True
warnings.filterwarnings("ignore", module=r"(pydicom|highdicom|dicomweb_client)\b")
