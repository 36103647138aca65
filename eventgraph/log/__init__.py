"""The log: threads of events in one file, readable without the code that wrote them."""
