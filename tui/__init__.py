"""The terminal interface. One cursor, a thread and an event in it, drives every pane.

`cursor` moves it, and `scene` reads what is to be seen there. `views` turn that into rows, which
`widgets` draw. Only `desk` writes to the log.
"""
