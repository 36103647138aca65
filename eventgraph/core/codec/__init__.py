"""Python values to JSON data ("wire" values) and back: exactly, or not at all.

    shape = shape_of(list[date])              # `declared`: a type, compiled once.
    wire = shape.encode([date(2030, 1, 31)])  # [{"$": "date", "v": "2030-01-31"}]
    shape.decode(wire, Reading())             # The same list again.

`wire` has the stored forms, `shapes`, `containers`, `records` and `pydantic_models` the code for
each kind of type, and `untyped` what can be done with a value whose type is not known.
"""
