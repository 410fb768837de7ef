"""A small project whose datasets read state in all the usual ways."""
