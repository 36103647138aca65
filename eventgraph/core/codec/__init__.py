"""Python values to JSON data ("wire" values) and back: exactly, or not at all."""
