"""Cutting text into the terms that a search compares, with no setting for its language.

An item is indexed under its words. A question becomes weighted `Clue`s, which find a word by:

    the word itself     without case and accents. The index takes English endings off
    its stems           "Hunde" finds "Hund", and "кошку" finds "кошка"
    a compound's tail   "Farbe" finds "Lieblingsfarbe", and the other way round
    pairs of letters    for scripts without spaces, such as Chinese, Japanese and Thai

A question's small words ("what", "is", "the") are left out, unless it has no others.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

QUESTION_WORDS_MAX = 64
"""Of a longer question, only the first and the last words count."""

_WORD_CHARS_MAX = 64
_ENDING_CHARS_MAX = 3
_COMPOUND_CHARS_MIN = 9
_STEM, _TAIL = "·", "¬"
_HAN = "\u3005\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_UNSPACED = f"{_HAN}\u3041-\u30fa\u30fc\uac00-\ud7a3\u0e01-\u0eff\u1000-\u109f\u1780-\u17d3"
_IS_UNSPACED, _IS_HAN = re.compile(f"[{_UNSPACED}]").match, re.compile(f"[{_HAN}]").match
_IS_HIRAGANA = re.compile("[\u3041-\u309f]+").fullmatch
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0655\u0640\u00ad\u200d]")
_HAS_DIGIT = re.compile(r"[\d§]").search
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ASCII_WORD = re.compile(r"[a-z0-9]+")
_ATTACHED = re.compile("[وفبكل]?ال|لل|[وبل]|ו?[הבלמשכ]|ו")  # noqa: RUF001
"""The articles and prepositions that Arabic and Hebrew write as part of the next word."""
_PLAIN_LETTERS = str.maketrans({"ı": "i", "ł": "l", "ø": "o", "đ": "d", "ة": "ه", "ى": "ي"})  # noqa: RUF001

_ENGLISH = """a about am an and any anything are as at be been by can could d did do does for from
    had has have he her him his how i if in is it its ll m me my of on or our please re s she should
    so t tell that the their them there they this to us ve was we were what when where which who
    whom whose why will with would you your"""
_OTHER_LATIN = (
    "am auf das dem den der des die du ein eine einen er es fur hat ich im in ist mein meine mit "
    "sie sind und von wann warum was welche welcher wer wie wo zu",
    "a au ce d de des du elle en est et il j je l la le les ma mes mon ou pour qu quand que quel "
    "quelle qui quoi sa ses son un une",
    "a al como con cual cuando de del donde el en es esta la las le los me mi mis para por que "
    "quien se su un una y",
    "a as com como da de do e em eu meu minha na no o onde os para qual quando que quem um uma",
    "a che chi come con cosa del della di dove e i il in la le mia mio per qual quale un una",
    "de een en het hoe ik in is mijn van waar wat welke wie zijn",
)
_OTHER_SCRIPTS = """в где и как какая какие какой когда кто ли меня мне мой моя на о он она с у что
    это я أين في ما ماذا من هل هو هي איפה את מה מי של कहाँ का की के को कौन क्या में मेरा मेरी है
    的 了 吗 呢 是 在 我 你 他 她 什 么 哪 什么 私 何"""  # noqa: RUF001


class Clue(NamedTuple):
    """An item with a word that has any of these terms gains `weight`, times the clue's rarity."""

    terms: tuple[str, ...]
    weight: float


def words_in(text: str) -> set[str]:
    """What an item with this text is indexed under."""
    words = _words(text)
    if (split := _HUMP.sub(" ", text)) != text:
        words += _words(split)
    return set(words if text.isascii() else (part for word in words for part in _parts(word)))


def has_forms(word: str) -> bool:
    """Whether other words may be related to it. An id or a number only matches itself."""
    return not (_IS_UNSPACED(word) or _HAS_DIGIT(word))


def terms_of(word: str) -> str:
    """The terms by which a clue finds the word, with spaces between them."""
    return " ".join([word, *_stems(word), *(tail + _TAIL for tail in _tails(word))])


def clues(question: str) -> list[Clue]:
    parts = list(dict.fromkeys(part for word in _words(question) for part in _parts(word)))
    small = _small_words(set(parts))
    small |= {part for part in parts if _IS_HAN(part) and small.issuperset(part)}
    parts = [part for part in parts if part not in small] or parts
    del parts[QUESTION_WORDS_MAX // 2 : -QUESTION_WORDS_MAX // 2]
    found = []
    for part in parts:
        if _IS_UNSPACED(part):  # A lone character says little, and hiragana is mostly grammar.
            found.append(Clue((part,), 0.3 if len(part) == 1 or _IS_HIRAGANA(part) else 1))
            continue
        found.append(Clue((part,), 0.5))
        found.append(Clue((part, part + _TAIL, *_stems(part), *_tails(part)), 0.5))
    return found


def _words(text: str) -> list[str]:
    if text.isascii():
        return [word[:_WORD_CHARS_MAX] for word in _ASCII_WORD.findall(text.lower())]
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    words = _word_pattern().findall(unicodedata.normalize("NFC", bare).translate(_PLAIN_LETTERS))
    return [word if _IS_UNSPACED(word) else word[:_WORD_CHARS_MAX] for word in words]


@cache
def _word_pattern() -> re.Pattern[str]:
    r"""`\w` leaves out the marks with which Indic scripts write vowels. An emoji is a word too."""
    marks = "".join(c for c in map(chr, range(0x900, 0x1000)) if unicodedata.category(c)[0] == "M")
    spaced = rf"(?:(?![{_UNSPACED}])(?:[^\W_]|[{marks}]))+"
    return re.compile(f"[{_UNSPACED}]+|{spaced}|[\u2600-\u27bf\U0001f300-\U0001faff]")


def _parts(word: str) -> list[str]:
    """The word or, in a script without spaces, its pairs and the characters that may be words."""
    if not _IS_UNSPACED(word) or len(word) == 1:
        return [word]
    korean_root = [word[0]] if "\uac00" <= word[0] <= "\ud7a3" else []
    is_alphabet = "\u0e01" <= word[0] <= "\u17d3"  # Its pairs are too common to say much.
    triples = [word[at : at + 3] for at in range(len(word) - 2)] if is_alphabet else []
    return [*map("".join, pairwise(word)), *triples, *filter(_IS_HAN, word), *korean_root]


def _stems(word: str) -> Iterator[str]:
    """Two forms of a word share one of these."""
    least = 4 if word.isascii() else 3
    attached = None if word.isascii() else _ATTACHED.match(word)
    for form in [word, word[attached.end() :]] if attached else [word]:
        for size in range(max(least, len(form) - _ENDING_CHARS_MAX), len(form) + 1):
            yield form[:size] + _STEM
    if len(word) == least and word[-1] in "aeiou":  # As "vivo" and "vive".
        yield word[:-1] + _STEM


def _tails(word: str) -> list[str]:
    if len(word) < _COMPOUND_CHARS_MIN or not word.isalpha():
        return []
    return [word[-size:] for size in range(4, min(len(word) - 3, 12))]


def _small_words(question: set[str]) -> set[str]:
    """Those of the language that the question seems to be in: "son" is small only in French."""
    english, scripts, *others = (question & words for words in _small_word_lists())
    likeliest = max(others, key=len)
    return scripts | (likeliest if len(likeliest) > max(len(english), 1) else english)


@cache
def _small_word_lists() -> list[set[str]]:
    return [set(_words(words)) for words in (_ENGLISH, _OTHER_SCRIPTS, *_OTHER_LATIN)]
