"""Going on live from a changed past."""
