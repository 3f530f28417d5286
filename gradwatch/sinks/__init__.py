"""Where findings and records go: the log, HTTP, a gateway and the run log."""
