"""The parts of a screen. None of them reads the log while it draws."""
