"""Speed, by `python -m benchmarks`, and the studies whose texts and rivals do not ship with the package."""
