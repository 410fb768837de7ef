"""Speed and memory beside stock torch and other loaders. Run ``python -m benchmarks --help``."""
