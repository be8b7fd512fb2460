"""The user's code in a pack: finding it, storing it once, and loading it apart from all other code."""
