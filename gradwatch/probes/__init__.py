"""Probes read torch and the machine, and return plain data."""
