"""The log: threads of events in a file or a database, readable without the code that wrote them."""
