"""The PyTorch front end: `convert` traces a network with torch.fx, calibrates it and folds it."""

from bitmill.tracing.conversion import check, convert, convert_with_report
from bitmill.tracing.report import Report

__all__ = ["Report", "check", "convert", "convert_with_report"]
