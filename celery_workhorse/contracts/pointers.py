"""JSON Pointers, which name a place in a schema or in a value."""

from collections.abc import Iterable

Steps = tuple[str, ...]


def pointer(path: Iterable[object]) -> str:
    return "".join(["/" + str(part).replace("~", "~0").replace("/", "~1") for part in path])


def split_pointer(text: str) -> Steps:
    if "~" not in text:
        return tuple(text.split("/")[1:])
    return tuple(part.replace("~1", "/").replace("~0", "~") for part in text.split("/")[1:])
