"""A module for each library's handles. None imports its library until one of them is met."""
