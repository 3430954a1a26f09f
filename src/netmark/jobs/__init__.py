"""Jobs that put several of the owner's steps together, and the report."""
