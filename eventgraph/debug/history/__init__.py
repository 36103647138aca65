"""What changed, and who changed it: diff, blame and statistics."""
