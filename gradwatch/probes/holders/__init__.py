"""Reads the heap and the user's source, to name a variable and its line."""
