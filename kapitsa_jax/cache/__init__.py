"""Keys, the prefix index, checkpoint placement and eviction; no device code."""
