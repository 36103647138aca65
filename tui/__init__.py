"""The terminal interface. One cursor, a thread and an event in it, drives every pane.

A key becomes a motion of the `cursor`. `scene` reads what is to be seen there, off the UI's thread.
`views` turn that into `rows`, which `widgets` draw and `screens` arrange. Only `writing` appends
to the log, once one of the `write_dialogs` has said what will be appended.
"""
