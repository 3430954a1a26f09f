"""The parts of the `spread` scheme. docs/spread.md explains the method."""
