"""Ties: a keyed coin settles the queries on which a served model is torn between two answers."""
