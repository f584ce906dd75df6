"""Diagnosis, lesions, maps and referral for retinal images."""

from maculens.analysis.results import Analysis
from maculens.analyzer import Analyzer
from maculens.errors import MaculensError

__version__ = "0.2.0"
__all__ = ["Analysis", "Analyzer", "MaculensError", "__version__"]
