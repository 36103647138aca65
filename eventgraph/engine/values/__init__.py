"""Channel values on their way to and from users' code."""
