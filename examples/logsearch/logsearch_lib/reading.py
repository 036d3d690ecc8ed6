"""A log file as a stream of bytes: decompressed, and in UTF-8 if it was in UTF-16 or UTF-32."""

import codecs
import os
import re
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from importlib import import_module
from typing import Any, BinaryIO

BLOCK = 256 << 10
# A decompressor that meets damage drops the block in hand, so a small block loses less.
SALVAGE_BLOCK = 256

# Imported on use, because Python can be built without bz2 or lzma.
_COMPRESSIONS: list[tuple[bytes, str, Callable[[], Any]]] = [
    (rb"\x1f\x8b", "gzip", lambda: import_module("zlib").decompressobj(wbits=31)),
    (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", "bzip2", lambda: import_module("bz2").BZ2Decompressor()),
    (rb"\xfd7zXZ\0", "xz", lambda: import_module("lzma").LZMADecompressor()),
]
_ENCODINGS = [
    (rb"\xff\xfe\0\0|\0\0\xfe\xff", "utf-32"),
    (rb"\xff\xfe|\xfe\xff", "utf-16"),
    (rb"([\t-~]\0){8}", "utf-16-le"),
    (rb"(\0[\t-~]){8}", "utf-16-be"),
]


def read_blocks(path: str, size: int = BLOCK) -> Generator[bytes, None, None]:
    """Yield the file's text. Any fault is an OSError, raised after all that came before it."""
    with _open(path) as file:
        blocks: Iterable[bytes] = iter(lambda: file.read(size), b"")
        if compression := _compression(file):
            blocks = _decompress(iter(blocks), size, *compression)
        yield from _in_utf8(blocks)


def read_tail(path: str, size: int) -> bytes:
    """The last bytes of a file, or none if it is compressed: that would mean reading it all."""
    with _open(path) as file:
        if _compression(file):
            return b""
        file.seek(max(0, os.fstat(file.fileno()).st_size - size))
        return file.read(size)


def _open(path: str) -> BinaryIO:
    # Opening a FIFO would wait for a writer, and a device may never end.
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError("not a regular file")
    return open(path, "rb")


def _compression(file: BinaryIO) -> tuple[str, Callable[[], Any]] | None:
    head = file.read(16)
    file.seek(0)
    return next(((name, start) for magic, name, start in _COMPRESSIONS if re.match(magic, head)), None)


def _decompress(blocks: Iterator[bytes], size: int, name: str, start: Callable[[], Any]) -> Iterator[bytes]:
    """Unlike `bz2.open` and `lzma.open`, this never takes a damaged later stream for the file's end."""
    data = b""
    while data or (data := next(blocks, b"")):
        if not (data := data.lstrip(b"\0")):  # Streams may be padded.
            continue
        try:
            stream = start()
            while not stream.eof:
                text = stream.decompress(data, size)
                data = getattr(stream, "unconsumed_tail", b"")
                if text:
                    yield text
                elif not (stream.eof or data or (data := next(blocks, b""))):
                    raise EOFError
        except EOFError:
            raise OSError(f"the {name} data is cut short") from None
        except ImportError:
            raise OSError(f"this Python was built without {name}") from None
        except Exception as error:  # The three modules share no narrower base.
            raise OSError(f"the {name} data is damaged, and what was read may be garbled ({error})") from None
        data = stream.unused_data


def _in_utf8(blocks: Iterable[bytes]) -> Iterator[bytes]:
    decoder = None
    for number, block in enumerate(blocks):
        if number == 0:
            block = block.removeprefix(codecs.BOM_UTF8)
            if encoding := next((name for magic, name in _ENCODINGS if re.match(magic, block)), None):
                decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        yield decoder.decode(block).encode() if decoder else block
