"""The report: all four analyses, and what they found, in one page."""

from interp.report.report import Report

__all__ = ["Report"]
