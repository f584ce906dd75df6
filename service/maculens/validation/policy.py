"""How a bundle's probabilities and thresholds are to be fitted. The bundle keeps its policy."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from maculens.bundle.manifest import Probability
from maculens.bundle.vocabulary import Record
from maculens.datasets.cases import Selection

FEWEST = 5  # positives, and negatives, without which a finding's probabilities are left alone
Share = Annotated[float, Field(gt=0, le=1)]


class Risk(Selection):
    """The share of the eyes with a finding, among the rows that match, that may be cleared."""

    finding: str
    cleared: Share


class Policy(Record):
    rule: Literal["risk", "percentile"] = "risk"
    scale_probabilities: bool = True
    prevalence: dict[str, Annotated[float, Field(gt=0, lt=1)]] = {}
    """Where a finding's probabilities are to hold. By default, as in the validation images."""
    caution: float = Field(default=0.5, ge=0, le=0.5)
    """The quantile of the passes that gives an answer's confidence."""
    plain_disease: dict[str, Probability] = {}
    specificity: dict[str, Probability] = {}
    """Findings whose cutoff is set to reach this specificity, where that is below 0.5."""
    percentile: float = Field(default=10, ge=0, le=100)
    """Percentile rule: the share of each answer, in percent, that is called uncertain."""
    confidence: Probability = 0.8
    """Risk rule: an answer with less support than this is uncertain."""
    fixed: dict[str, dict[Literal["present", "absent"], Probability]] = {}
    """Risk rule: answers that need another support than that."""
    weights: dict[str, PositiveFloat] = {}
    """Risk rule: how much a finding's odds count against clearing. A class's are 1 by default."""
    disease_cleared: Share = 0.01
    """Risk rule: the share of eyes with a named disease that may go unreferred."""
    abnormal_cleared: Share = 0.05
    """Risk rule: the same for eyes with any abnormality."""
    risks: dict[str, Risk] = {}
    """Risk rule: the same for each severity."""
    sensitivity: Share | None = None
    """Risk rule, in place of those risks: the share of diseased patients not to be cleared."""
