"""Events, values, the fold and the step rules. No I/O, clock, threads or `await`."""
