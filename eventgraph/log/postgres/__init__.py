"""The store protocol on a PostgreSQL database. Imported only when a log is named by URL."""
