"""Expands a compressed body piece by piece, so that a small message cannot fill the memory."""

import importlib
import io
import zlib
from collections.abc import Iterator
from typing import Any

from kombu.compression import get_decoder

_PIECE_BYTES = 1024 * 1024

# Brotli expands one byte to a megabyte at most, and its older libraries cannot limit their output.
_BROTLI_INPUT_BYTES = 16


class ExpandsTooFarError(ValueError):
    def __init__(self, size: int) -> None:
        super().__init__(f"It expands to at least {size:,} bytes.")
        self.size = size


def expanded_size(data: bytes, compression: str, limit: int) -> int:
    """Counts no further than a little past the limit."""
    size = 0
    for piece in _pieces(data, compression):
        if (size := size + len(piece)) > limit:
            break
    return size


def expand(data: bytes, compression: str, limit: int) -> bytes:
    expanded = io.BytesIO()
    for piece in _pieces(data, compression):
        if (size := expanded.tell() + len(piece)) > limit:
            raise ExpandsTooFarError(size)
        expanded.write(piece)
    return expanded.getvalue()


def _pieces(data: bytes, compression: str) -> Iterator[bytes]:
    """Goes by Kombu's decoder and not by its name, since an app can register its own under any name."""
    decoder = get_decoder(compression)
    library = getattr(decoder, "__module__", None) or ""
    if decoder is zlib.decompress:
        return _of_zlib(data)
    if library in ("bz2", "lzma", "gzip", "compression.zstd", "backports.zstd"):
        return _of_file(importlib.import_module(library).open(io.BytesIO(data)))
    if library == "kombu.compression":
        # Kombu's own function for zstd, before 5.7.
        return _of_file(importlib.import_module("zstandard").open(io.BytesIO(data)))
    if library.lstrip("_").startswith("brotli"):
        return _of_brotli(importlib.import_module(library).Decompressor(), data)
    return iter([decoder(data)])


def _of_zlib(data: bytes) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    while not stream.eof:
        piece = stream.decompress(data, _PIECE_BYTES)
        data = stream.unconsumed_tail
        if not (piece or stream.eof):
            raise EOFError
        yield piece


def _of_file(file: Any) -> Iterator[bytes]:
    with file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


def _of_brotli(stream: Any, data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _BROTLI_INPUT_BYTES):
        yield stream.process(data[start : start + _BROTLI_INPUT_BYTES])
        # Newer libraries hold some of their output back.
        while piece := stream.process(b""):
            yield piece
    if not stream.is_finished():
        raise EOFError
