"""Reads the memory of devices and of the host."""
