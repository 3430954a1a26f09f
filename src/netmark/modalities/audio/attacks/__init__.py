"""Attacks that need sound."""
