"""The loader: its options, samplers, seeding and collation."""
