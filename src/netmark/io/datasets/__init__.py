"""Data sets from files, folders, names and Python objects."""

from netmark.io.datasets.load import DataLike, load_data, load_pixels

__all__ = ["DataLike", "load_data", "load_pixels"]
