"""Attacks, one to a file. None of them can reach the owner's key. The names here are what a new attack builds on."""

from netmark.attacks._base import Attack, Loot, Thief

__all__ = ["Attack", "Loot", "Thief"]
