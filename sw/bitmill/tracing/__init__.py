"""The PyTorch front end: `convert` records a network's forward, calibrates it and folds it."""

from bitmill.fold import Report
from bitmill.tracing.conversion import check, convert, convert_with_report

__all__ = ["Report", "check", "convert", "convert_with_report"]
