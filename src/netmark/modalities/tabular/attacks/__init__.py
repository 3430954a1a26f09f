"""Attacks on models of tables."""
