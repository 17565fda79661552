"""The cache tiers at work: device pages, copies up and down, and the disk with its threads."""
