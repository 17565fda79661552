"""The Python API: a model in this process, its batches and its snapshots."""
