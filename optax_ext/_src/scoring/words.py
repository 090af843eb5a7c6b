"""The words of a text, in any script. They are what gets hashed, so they may never change."""

import functools
import re
import unicodedata
from typing import Any

ASCII_WORD = r"[a-z0-9]+|\$"  # What `words` finds in lower-case ASCII.
_find_ascii_words = re.compile(ASCII_WORD).findall
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")


@functools.cache
def _patterns() -> tuple[Any, Any]:
    import regex  # Only here, for the start-up time. Python's `re` knows no scripts or marks.

    scripts = "".join(rf"\p{{Script={script}}}" for script in _UNSPACED_SCRIPTS)
    unspaced = rf"[\p{{L}}&&[{scripts}ー]]\p{{M}}*"  # Both kinds of kana share that length mark.
    spaced = rf"[[\p{{L}}--[{scripts}ー]]\p{{N}}]\p{{M}}*"
    token = rf"((?:{spaced})+|[\p{{Sc}}\p{{So}}])|((?:{unspaced})+)"
    return regex.compile(token, regex.V1), regex.compile(unspaced, regex.V1)


def words(text: str) -> list[str]:
    """Returns the distinct words, in order and without case. A currency sign or an emoji is one.

    A script without spaces gives each character and each adjacent pair, as is usual in retrieval.
    """
    if text.isascii():
        return list(dict.fromkeys(_find_ascii_words(text.lower())))
    token, character = _patterns()
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    # Turkish pairs İ with i and I with ı, so all four are taken as one letter.
    folded = folded.replace("i\u0307", "i").replace("ı", "i")
    found = []
    for word, run in token.findall(folded):
        if word:
            found.append(word)
        else:
            characters = character.findall(run)
            found += [*characters, *map(str.__add__, characters, characters[1:])]
    return list(dict.fromkeys(found))
