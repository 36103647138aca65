"""A question finds what its asker expects."""

import pytest

from eventgraph import InvalidArgument, Log

FACTS = {
    "What is the user's favourite colour?": "Her favourite colour is blue",
    "Where does she live?": "Ada lives in Lisbon",
    "any allergies?": "Allergic to peanuts",
    "What is my son's name?": "Her son is called Tom",
    "which CAFE?": "Meets at the Café Müller",
    "time zone": {"timeZone": "CET"},
    "order 4711": {"order_id": 4711},
    "Welche Farbe mag sie?": "Ihre Lieblingsfarbe ist grün",
    "Wie heißen die Hunde?": "Der Hund bellt",
    "¿Dónde vive?": "Vivo en Sevilla",
    "Quel est le prénom de sa mère ?": "Sa mère s'appelle Anne",
    "Как зовут мою кошку?": "Кошка спит на окне",
    "我喜欢喝什么？": "用户喜欢喝绿茶",  # noqa: RUF001
    "我的猫叫什么": "家里有一只猫",
    "コーヒーは好きですか": "毎朝コーヒーを飲みます",
    "고양이는 어디에 있나요?": "고양이가 두 마리",
    "ชอบกินอะไร": "ฉันชอบกินข้าวผัด",
    "أين السيارة؟": "عندي سيارة حمراء",
    "איפה הכלב?": "יש לי כלב גדול",
    "मेरी किताबें कहाँ हैं?": "किताब मेज़ पर है",
}


@pytest.fixture
def memory():
    with Log(":memory:") as log:
        yield log.memory


def found(memory, text, **options):
    return [hit.value for hit in memory.search(("n",), text, **options)]


def test_a_question_in_any_language_finds_its_fact_first(memory):
    distractors = ["It is what it is", "The report is on the desk", "これは本です", "他是我的朋友"]
    memory.put_many(("n",), {f"{n}": v for n, v in enumerate([*FACTS.values(), *distractors])})
    assert {question: found(memory, question)[:1] for question in FACTS} == {
        question: [fact] for question, fact in FACTS.items()
    }
    assert found(memory, "What is the capital of Peru?") == []
    assert found(memory, "what is it")[0] == "It is what it is"


@pytest.mark.parametrize(
    "text", ['"tea', "tea* AND (", "NEAR(tea", "text:tea", "tea\0\ud800", "-tea"]
)
def test_a_question_is_never_a_query(memory, text):
    memory.put(("n",), "k", "tea")
    assert found(memory, text) == ["tea"]
    assert found(memory, "?!") == []


def test_an_old_item_is_found_among_many_that_share_its_words(memory):
    memory.put_many(("n",), {"a": "red apple", "b": "red quince", "c": "quince"})
    memory.put_many(("n",), {f"{n}": ["red car", "green apple"][n % 2] for n in range(1200)})
    assert found(memory, "red apple")[0] == "red apple"
    assert found(memory, "red quince")[:2] == ["red quince", "quince"]


def test_embeddings_find_by_meaning_and_are_made_once(memory):
    texts = []

    def embed(batch):
        texts.extend(batch)
        return [["dog" in t or "pet" in t, "tea" in t or "drink" in t] for t in batch]

    memory.put(("n",), "a", "a dog")
    memory.embed_with(embed, model="toy")
    memory.put(("n",), "b", "tea")
    memory.put(("other",), "c", "another dog")
    assert [found(memory, text) for text in ("pet", "drink")] == [["a dog"], ["tea"]]
    assert len(texts) == len(set(texts)) == 5
    memory.embed_with(lambda batch: [[1, 2, 3]] * len(batch), model="toy")
    with pytest.raises(InvalidArgument, match="another length"):
        found(memory, "pet")
    memory.embed_with(lambda batch: "no", model="toy")
    with pytest.raises(InvalidArgument, match="list of numbers"):
        memory.put(("n",), "d", "x")
