"""The benchmarks. `make bench` runs the main one, and docs/performance.md has their figures."""
