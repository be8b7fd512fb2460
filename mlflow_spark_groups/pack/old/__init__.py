"""Readers for what only earlier versions of the format hold."""
