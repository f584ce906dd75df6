"""Diagnosis, lesions, maps and referral for retinal images."""

import os

# onnxruntime reads this as it is imported. Otherwise it keeps a device id and reports usage.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from maculens.analysis.results import Analysis
from maculens.analyzer import Analyzer
from maculens.errors import MaculensError

__version__ = "0.4.1"
__all__ = ["Analysis", "Analyzer", "MaculensError", "__version__"]
