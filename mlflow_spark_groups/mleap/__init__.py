"""MLeap bundles, read into programs and written from them, with no JVM."""
