"""`resync()`, the only code that changes the user's objects."""
