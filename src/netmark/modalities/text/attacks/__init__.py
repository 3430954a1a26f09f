"""Attacks on classifiers of text."""
