"""Entry points. Flags are read here only."""
