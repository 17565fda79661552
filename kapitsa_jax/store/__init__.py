"""The SSD format, its quota and its recovery."""
