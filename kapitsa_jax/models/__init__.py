"""Configs, weights, state pytrees and pure steps; one file a family."""
