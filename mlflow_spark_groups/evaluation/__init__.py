"""Splits, metrics and gates."""
