"""Folders at artifact URIs, the artifact repository plugin, and the environment of an executor."""
