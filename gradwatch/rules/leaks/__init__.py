"""Things that pile up."""
