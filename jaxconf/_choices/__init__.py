"""Combining several methods, or choosing one of them, after seeing the data."""
