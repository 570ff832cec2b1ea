"""Reads MLIR as people save it, and refuses what cannot be MLIR before IREE sees it."""

from __future__ import annotations

import codecs
import os
import re
import sys
from dataclasses import dataclass, field
from itertools import accumulate
from typing import BinaryIO

from layout_passes.diagnostics import Diagnostic, LayoutError

MAX_BYTES = 64 << 30
MAX_NESTING = 256
BYTECODE_MAGIC = b"ML\xefR"

_SPLIT_MARKER = re.compile(rb"^// -----[ \t]*$", re.MULTILINE)
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
# Weights are hex strings, which get an alternative that is several times faster.
_COMMENT_OR_STRING = re.compile(rb'//[^\n]*|"0x[^"]*+(?<!\\)"|"(?:[^"\\\n]++|\\.)*+"?')
_OLD_ATTENTION = re.compile(rb"iree_linalg_ext\.attention\s*(?:\{|ins\b)")
_DEPTH_CHANGE = dict.fromkeys(b"([{<", 1) | dict.fromkeys(b")]}>", -1)
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _DEPTH_CHANGE)


@dataclass(frozen=True)
class Source:
    """One MLIR program: bytecode, or UTF-8 text with plain line ends. `name` is what diagnostics call it."""

    name: str
    data: bytes = field(repr=False)

    @property
    def is_bytecode(self) -> bool:
        return self.data.startswith(BYTECODE_MAGIC)

    def split(self) -> list[Source]:
        """The parts between `// -----` lines, each padded so that it keeps its line numbers."""
        if self.is_bytecode:
            return [self]
        parts, lines = [], 0
        for part in _SPLIT_MARKER.split(self.data):
            parts.append(Source(self.name, b"\n" * lines + part))
            lines += part.count(b"\n")
        return parts


def read_source(path: str | os.PathLike[str]) -> Source:
    """Reads a file, or standard input if `path` is "-". Raises LayoutError if it cannot be MLIR."""
    name = os.fspath(path)
    try:
        if name == "-":
            return _read("<stdin>", sys.stdin.buffer)
        with open(name, "rb") as stream:
            _check_size(name, os.fstat(stream.fileno()).st_size)
            return _read(name, stream)
    except OSError as error:
        raise _refusal(name, f"cannot read the input: {error.strerror}") from None
    except MemoryError:
        raise _refusal(name, "the input does not fit in memory; keep weights in a parameter file") from None


def make_source(data: str | bytes, name: str = "<string>") -> Source:
    """Normalises and checks a program that is already in memory."""
    if isinstance(data, str):
        data = data.encode(errors="replace")
    _check_size(name, len(data))
    if data.startswith(BYTECODE_MAGIC):
        return Source(name, data)
    text = _as_utf8(data)
    _check_is_text(name, text)
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    _check_code(name, text)
    return Source(name, text)


def _read(name: str, stream: BinaryIO) -> Source:
    # The first block is enough to refuse a large binary file, or an endless one.
    blocks = [stream.read(1 << 16)]
    if not blocks[0].startswith(BYTECODE_MAGIC):
        _check_is_text(name, _as_utf8(blocks[0]))
    if stream.seekable() and name != "<stdin>":
        stream.seek(0)
        return make_source(stream.read(), name)
    size = len(blocks[0])
    while block := stream.read(1 << 24):
        blocks.append(block)
        size += len(block)
        _check_size(name, size)
    return make_source(b"".join(blocks), name)


def _as_utf8(data: bytes) -> bytes:
    for marks, encoding in _WIDE_ENCODINGS.items():
        if data.startswith(marks):
            return data.decode(encoding, errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise _refusal(
            name, f"the input is over the limit of {MAX_BYTES >> 30} GiB; keep weights in a parameter file"
        )


def _check_is_text(name: str, text: bytes) -> None:
    if b"\0" in text:
        raise _refusal(
            name,
            "the input is a binary file, neither MLIR text nor MLIR bytecode; "
            "import a model to MLIR first (for ONNX, with iree-import-onnx)",
        )


def _check_code(name: str, text: bytes) -> None:
    # Exporters put the weights after the code, in a section that is most of the file and does not nest.
    weights = text.find(b"\n{-#")
    if weights > 0 and not text[text.find(b"#", weights + 4) + len(b"#-}") :].strip():
        text = text[:weights]
    code = _COMMENT_OR_STRING.sub(_blank, text)
    if not code or code.isspace():
        raise _refusal(name, "the input is empty: it holds no MLIR operation")
    if old := _OLD_ATTENTION.search(code):
        line = code.count(b"\n", 0, old.start()) + 1
        column = text.split(b"\n", line)[line - 1].find(b"iree_linalg_ext.attention") + 1
        raise _refusal(
            name,
            "this attention is in the syntax of an older IREE; write its maps as "
            "`<{indexing_maps = [...]}>`, with other attributes in braces after that, or export it again",
            line,
            column,
        )
    # MLIR's parser recurses once per bracket, and overflows its stack instead of failing.
    brackets = code.replace(b"->", b"").replace(b">=", b"").replace(b"<=", b"").translate(None, _NOT_BRACKETS)
    if any(depth > MAX_NESTING for depth in accumulate(map(_DEPTH_CHANGE.__getitem__, brackets))):
        raise _refusal(name, f"brackets are nested more than {MAX_NESTING} deep, which is the limit")


def _blank(match: re.Match[bytes]) -> bytes:
    return b'""' if match.string[match.start()] == ord('"') else b""


def _refusal(name: str, message: str, line: int = 1, column: int = 1) -> LayoutError:
    return LayoutError([Diagnostic("error", name, line, column, message)])
