"""Watermarking schemes, one to a file. The names here are what a new scheme builds on."""

from netmark.schemes._base import Finding, Job, Scheme
from netmark.schemes._bits import BitScheme
from netmark.schemes._patterns import PatternScheme, Stamp
from netmark.schemes._triggers import RandomLabelScheme

__all__ = ["BitScheme", "Finding", "Job", "PatternScheme", "RandomLabelScheme", "Scheme", "Stamp"]
