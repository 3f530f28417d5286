"""What gradwatch costs. `benchmarks/run` runs it all; docs/performance.md has the method and the figures."""
