"""Work that needs no server: benchmarks and trace replay."""
