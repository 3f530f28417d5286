"""Shows a run, live or from its log. Nothing here imports torch."""
