"""Real workflows that run from an installed package."""
