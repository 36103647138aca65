import pytest

from eventgraph.models.http.reading import EventDecoder


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_are_the_same_wherever_the_body_is_cut(newline):
    lines = ["\ufeffevent: a", ": hi", "data: é\u2028\x85\x0b", "data:  b", "", "", "data:c"]
    body = newline.join(lines).encode()
    for size in range(1, len(body) + 1):
        decoder = EventDecoder()
        events = [e for at in range(0, len(body), size) for e in decoder.feed(body[at : at + size])]
        assert [*events, *decoder.close()] == [("a", "é\u2028\x85\x0b\n b"), ("", "c")]
