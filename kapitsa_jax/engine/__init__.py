"""The scheduler (plain logic), the runner (owns the device) and the sampler."""
