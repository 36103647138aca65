"""What every provider that speaks HTTP shares. Only `transport` does I/O."""
