"""From the evidence of one attempt to its outcome and a reason. Pure: no clock and no I/O."""

from sweeper.diagnosis.evidence import Evidence, Verdict
from sweeper.diagnosis.signatures import CLUES
from sweeper.diagnosis.weighing import diagnose

__all__ = ["CLUES", "Evidence", "Verdict", "diagnose"]
