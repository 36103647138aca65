"""What people type means what it says, or is refused in our words."""

import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count
from urllib.parse import quote
from zoneinfo import ZoneInfo

from psycopg.conninfo import conninfo_to_dict

from eventgraph import InvalidArgument
from eventgraph.cli.params import parse_age
from eventgraph.core.codec.shapes import ANY
from eventgraph.debug.paths import part_at, split_path, with_part
from eventgraph.log.cron import next_time
from eventgraph.log.locations import locate
from eventgraph.log.memory.calls import check_filter, passes
from eventgraph.log.postgres.server import Server
from eventgraph.log.views import parse_checkpoint_id
from eventgraph.serve.calls import PositionIds, Refusal
from eventgraph.serve.streams import parse_event_id
from eventgraph.tui.filters import parse_filter
from tests.fuzz import drawing
from tests.fuzz.drawing import MARKS, several
from tests.fuzz.seeds import for_seeds

NUMBERS = [*"0127-.,", "99", "9" * 30, "9" * 5000, "٣", "²", "1e3"]
ZONES = ["UTC", "Europe/Paris", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"]


@for_seeds(300)
def test_a_path_leads_to_its_part_and_any_other_text_is_read_or_refused(rng):
    keys = several(rng, lambda: rng.choice([0, "a", drawing.text(rng)]), 4)
    value, text = "found", ""
    for key in reversed(keys):
        value = {key: value} if type(key) is str else rng.choice([list, tuple])([value])
        text = rng.choice([f"[{json.dumps(key)}]", *[f".{key}"] * (key in ("a", 0))]) + text
    channel, path = split_path(f"x.y{text}", ["x", "x.y"])
    assert (channel, part_at(wire := ANY.encode(value), path)) == ("x.y", "found")
    assert part_at(with_part(wire, tuple(keys), "new"), path) == "new"
    with suppress(InvalidArgument):
        _, path = split_path("x" + drawing.text(rng, [*MARKS, *NUMBERS, '["', '"]']), ["x"])
        part_at(ANY.encode(drawing.value(rng)), path)


@for_seeds(300)
def test_any_age_or_position_is_read_or_refused(rng):
    text = drawing.text(rng, NUMBERS, 7) + rng.choice(["", "", *"smhdw ", drawing.text(rng)])
    with suppress(ValueError):  # Click words this one.
        assert parse_age(text) <= datetime.now(UTC)
    with suppress(Refusal):
        assert len(parse_event_id(text)) in (0, 4)
    assert (parse_checkpoint_id(f"t@{text}") or ("t", 0))[1] in range(2**63)
    ids, position = PositionIds("run", text), rng.randrange(1, 2**48)
    id = ids.of(position)
    assert ids.position(id) == position
    with suppress(Refusal):
        other = drawing.harm_bytes(rng, id.encode()).decode(errors="replace")
        assert ids.of(ids.position(other)) == other


@for_seeds(300)
def test_any_filter_is_applied_or_refused(rng):
    words = ["status:", "has:", "time:", "tokens:", "meta:", "text:", "error", *" ><=kms"]
    with suppress(InvalidArgument):
        typed = parse_filter(drawing.text(rng, [*words * 3, *MARKS, *NUMBERS]))
        for bound in filter(None, (typed.assessed.time, typed.assessed.tokens)):
            assert bound.admits(-1) != bound.admits(float("inf"))
    assert not passes(Decimal("NaN"), {"$gt": drawing.integer(rng)})
    wanted = {rng.choice(["$gt", "$lte", "$ne", "$in", "a"]): drawing.json_data(rng)}
    with suppress(InvalidArgument):
        check_filter(wanted)
        assert passes(drawing.value(rng), wanted) in (True, False)


@for_seeds(40)
def test_a_cron_fires_when_the_wall_clock_first_reaches_its_time(rng):
    zone, minute = ZoneInfo(rng.choice(ZONES)), rng.choice([0, 15, 30, 45])
    hours = rng.sample([0, 1, 2, 3, 23], rng.randint(1, 3))
    month, day = rng.choice([(3, 28), (10, 24), (4, 4), (9, 5), (10, 3)])  # The clocks then change.
    after = datetime(2026, month, day, tzinfo=UTC) + timedelta(minutes=rng.randrange(2000))
    days = (datetime(2026, month, day - 1, tzinfo=zone) + timedelta(days=n) for n in range(5))
    times = [each.replace(hour=h, minute=minute).astimezone(UTC) for each in days for h in hours]
    cron = f"{minute} {','.join(map(str, hours))} * * *"
    assert next_time(cron, zone.key, after) == min(time for time in times if time > after)
    zone = ZoneInfo(rng.choice([name for name in ZONES if "Howe" not in name]))  # By whole hours.
    start = after.replace(minute=0)
    quarters = (start + timedelta(minutes=15 * n) for n in count())
    hourly = next(t for t in quarters if t > after and t.astimezone(zone).minute == minute)
    assert next_time(f"{minute} {rng.choice(['*', '0-23'])} * * *", zone.key, after) == hourly


@for_seeds(100)
def test_any_cron_gives_a_later_time_or_is_refused(rng):
    parts = [*"***/-,#LW?", *NUMBERS, "MON", "sat-sun", "FEB", "@daily", "31"]
    fields = [rng.choice(["*", "*", "1", drawing.text(rng, parts, 3)]) for _ in range(6)]
    zone = rng.choice([*ZONES * 3, "Europe", drawing.text(rng)])
    after = datetime(2026, 3, 29, tzinfo=UTC)
    with suppress(InvalidArgument):
        found = next_time(" ".join(fields[rng.randrange(2) :]), zone, after)
        assert found is None or found > after


@for_seeds(300)
def test_a_servers_url_means_what_it_does_to_libpq_and_never_shows_its_password(rng):
    password = (
        drawing.text(rng, [*"a@/?&%:=# é", "%40"], 4) + "SECRET" + drawing.text(rng, "a@/?=", 2)
    )
    spelled = rng.choice([password, quote(password, safe="")])
    place = rng.choice(["db", "db:5432/runs", "[::1]/runs", "a:1,b:2/runs", "/runs"])
    url = rng.choice(
        [f"postgresql://ann:{spelled}@{place}", f"postgres://{place}?user=ann&password={spelled}"]
    )
    try:
        Server(address := locate(url))  # It connects to nothing yet.
        options = conninfo_to_dict(address.url) if spelled != password else None
    except InvalidArgument as error:
        address, options = error, None
        assert spelled == password
    assert "SECRET" not in repr(address)
    if options:
        assert options | address.secrets == conninfo_to_dict(url)
