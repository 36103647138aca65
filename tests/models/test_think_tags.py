import pytest

from eventgraph.models.openai import ThinkTags


@pytest.mark.parametrize(
    ("content", "reasoning", "text"),
    [
        ("\n<think>a </b> <</think>\n\nYes, </think>.", "a </b> <", "Yes, </think>."),
        ("<think></think>Yes", "", "Yes"),
        ("<think>never ends </thi", "never ends </thi", ""),
        ("Write <think>x</think>", "", "Write <think>x</think>"),
        (" <thin ice", "", " <thin ice"),
        (" <thi", "", " <thi"),
    ],
)
def test_split_is_the_same_wherever_the_content_is_cut(content, reasoning, text):
    for size in range(1, len(content) + 1):
        tags = ThinkTags()
        deltas = [tags.feed(content[at : at + size]) for at in range(0, len(content), size)]
        deltas.append(tags.close())
        assert "".join(delta.reasoning for delta in deltas) == reasoning
        assert "".join(delta.text for delta in deltas) == text
