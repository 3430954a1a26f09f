"""The owner's jobs. This is the only code that opens the owner's key."""
