"""The agent's wiring, by subject: each monitor runs probes, hands their evidence to detectors and reports the result."""
