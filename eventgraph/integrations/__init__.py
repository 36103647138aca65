"""Durability for code that is written with other libraries. Each module needs its own extra."""
