"""Monitors run probes at the right moments, hand plain data to the detectors, and report the findings."""
