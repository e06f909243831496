"""The rendered default dataset, and published benchmarks."""
