"""The pickler that swaps handles for recipes and sends code by value, and the checker."""
