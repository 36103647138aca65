from base64 import b64encode

import msgspec
import pytest

from eventgraph import InvalidArgument, LimitExceeded
from eventgraph.agents import create_react_graph
from eventgraph.models import (
    ErrorResponse,
    Media,
    Message,
    OpenAIProvider,
    Request,
    ScriptedProvider,
    ToolCall,
    estimate_tokens,
    model_calls,
    to_message,
)
from tests.models.servers import Says, error

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
PDF = b"%PDF-1.4 /Type /Pages /Type /Page /Type/Page"
PNG_URL = f"data:image/png;base64,{b64encode(PNG).decode()}"
PDF_64 = b64encode(PDF).decode()
IMAGE, DOCUMENT = Media("image/png", PNG), Media("application/pdf", PDF, "a.pdf")


def saying(*parts, role="user"):
    return {"role": role, "content": list(parts)}


def image(url, **rest):
    return {"type": "image_url", "image_url": {"url": url, **rest}}


@pytest.mark.parametrize(
    ("part", "media"),
    [
        (image(PNG_URL), IMAGE),
        (image(PNG_URL, detail="low"), Media("image/png", PNG, detail="low")),
        ({"type": "input_image", "image_url": PNG_URL}, IMAGE),
        (image("https://a.test/b.jpg?c"), Media("image/jpeg", url="https://a.test/b.jpg?c")),
        (image("https://a.test/b.html"), Media("image/*", url="https://a.test/b.html")),
        ({"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_64}}, DOCUMENT),
        ({"type": "input_file", "file_data": "data:text/csv,a%2Cb"}, Media("text/csv", b"a,b")),
        (DOCUMENT, DOCUMENT),
    ],
)
def test_parts_become_content_and_media(part, media):
    message = to_message(saying({"type": "text", "text": "Before"}, part, "after"))
    assert message == Message("user", "Before\nafter", media=[media])
    assert to_message(msgspec.to_builtins(message)) == message


@pytest.mark.parametrize(
    ("message", "says"),
    [
        (saying(image("data:image/png;base64,@@")), "not base64"),
        (saying(image("data:image/png;base64,")), "not empty"),
        (saying(image("cat.png")), "from_file"),
        (saying({"type": "file", "file": {"file_id": "f"}}), "file_data"),
        (saying(image(PNG_URL), role="system"), "Only a user or a tool"),
    ],
)
def test_a_part_that_cannot_be_kept_is_refused(message, says):
    with pytest.raises(InvalidArgument, match=says):
        to_message(message)


def test_size_is_limited():
    with pytest.raises(LimitExceeded, match="33,554,432"):
        Media("image/png", bytes(32 * 2**20 + 1))


def test_a_file_is_known_by_its_content_and_its_repr_has_no_bytes(tmp_path):
    (tmp_path / "cat.jpg").write_bytes(PNG)
    assert repr(Media.from_file(tmp_path / "cat.jpg")) == "<Media image/png 'cat.jpg' of 264 bytes>"


def test_estimates():
    def tokens(media):
        return estimate_tokens([Message("user", media=[media])]) - 4

    assert [*map(tokens, [IMAGE, DOCUMENT, Media("text/plain", b"abcdef")])] == [1600, 5000, 2]


def test_media_goes_through_the_log(open_engine):
    engine = open_engine(create_react_graph(ScriptedProvider(["A cat."])))
    result = engine.run({"messages": saying("What?", image(PNG_URL))}, thread="t")
    (call,) = model_calls(engine.log, "t")
    assert result.values["messages"][0].media == call.request.messages[-1].media == (IMAGE,)


def test_users_and_tools_show_media_in_every_format(write):
    calls = [ToolCall("f", {}, "a"), ToolCall("f", {}, "b")]
    linked = Media("image/*", url="https://a.test/cat")  # Only the server would fetch it.
    messages = [
        Message("user", "What?", media=[IMAGE, DOCUMENT, linked, Media("text/csv", b"x,y")]),
        Message("assistant", "", calls),
        Message("tool", tool_call_id="a", media=[IMAGE, DOCUMENT, Media("audio/wav", b"RIFF")]),
        Message("tool", "Nothing.", tool_call_id="b"),
    ]
    sent = str(write(Request(messages)))
    assert (sent.count(b64encode(PNG).decode()), sent.count(PDF_64)) == (2, 2)
    assert all(text in sent for text in (linked.url, "x,y", "audio/wav of 4 bytes"))


def test_chat_completions_shows_a_tools_media_after_all_results(server):
    server.otherwise = Says("A cat.")
    results = [Message("tool", tool_call_id=id, media=[IMAGE]) for id in "ab"]
    OpenAIProvider(base_url=server.url, model="m").complete(Request(results))
    assert [m["role"] for m in server.requests[0].json["messages"]] == ["tool", "tool", "user"]


def test_new_media_that_cannot_be_sent_is_refused(write):
    with pytest.raises(InvalidArgument, match="audio/wav"):
        write(Request([Message("user", media=[Media("audio/wav", b"RIFF")])]))


def test_a_blind_model_refuses_a_new_image_but_not_the_rest_of_the_chat(server, connect):
    blind = error(400, "This model takes no image")
    server.otherwise = lambda request: blind if b"iVBOR" in request.body else Says("Ok")
    shown = Message("user", "What?", media=[IMAGE])
    with pytest.raises(ErrorResponse, match="no image"):
        connect().complete(Request([shown]))
    assert connect().complete(Request([shown, Message("user", "Hi")])).message.content == "Ok"


@pytest.mark.parametrize("name", ["notes.md", "settings.yaml", "Makefile", "a.sql", "a.eml"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_file_of_any_name_goes_as_text(write, tmp_path, name, encoding):
    (tmp_path / name).write_text("Grüße", encoding=encoding)
    body = write(Request([Message("user", media=[Media.from_file(tmp_path / name)])]))
    assert f"[{name}]\\nGrüße" in str(body)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_text_in_another_encoding_is_refused_and_not_garbled(write, encoding):
    document = Media("text/csv", "Grüße".encode(encoding))
    with pytest.raises(InvalidArgument, match="UTF-8"):
        write(Request([Message("user", media=[document])]))


@pytest.mark.parametrize("label", ["image/jpg", "image/png", "application/octet-stream"])
def test_an_image_is_sent_under_the_type_that_its_data_shows(write, label):
    body = write(Request([Message("user", media=[Media(label, b"\xff\xd8\xff\xe0")])]))
    assert "image/jpeg" in str(body)
