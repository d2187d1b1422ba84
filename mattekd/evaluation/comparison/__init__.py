"""`mattekd compare`: models against the first one on smaller frames, at equal time."""

from mattekd.evaluation.comparison.plots import error_against_time
from mattekd.evaluation.comparison.report import Report, Row, Verdict
from mattekd.evaluation.comparison.run import compare
from mattekd.evaluation.comparison.selection import Limits
from mattekd.evaluation.comparison.summary import summary

__all__ = ["Limits", "Report", "Row", "Verdict", "compare", "error_against_time", "summary"]
