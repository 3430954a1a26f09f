"""A study's report, drawn from its record alone."""
