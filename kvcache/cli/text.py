"""A user's text, from a flag or a file."""

from pathlib import Path

from kvcache import files
from kvcache.errors import InputError


def read(file: Path) -> str:
    """The file's text, without the byte order mark, carriage returns and final white space that editors add."""
    try:
        text = files.expanded(file).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Give the path of a text file.") from None
    except UnicodeDecodeError as error:
        raise _not_utf8(file, f"byte {error.start} is {error.object[error.start]:#04x}") from None
    if "\0" in text:
        raise _not_utf8(file, "it holds NUL bytes")
    if not text.strip():
        raise InputError(f"{file} is empty. Give a file with some text in it.")
    return text.rstrip()


def line(data: bytes) -> str:
    """A line of standard input, which may be a pipe from a file."""
    try:
        if b"\0" not in data:
            return data.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        pass
    raise InputError("That line is not UTF-8 text, and is passed over. Set the terminal, or save the file, as UTF-8.")


def prompt(text: str | None, file: Path | None) -> str:
    if text is None and file is not None:
        return read(file)
    if text is None or file is not None:
        raise InputError("Give either --prompt TEXT or --prompt-file FILE.")
    if not text.strip():
        raise InputError("--prompt is empty. Give it some text.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("--prompt is not UTF-8 text. Set the terminal to UTF-8, or use --prompt-file.") from None
    return text


def _not_utf8(file: Path, sign: str) -> InputError:
    remedy = "If it is UTF-16, another encoding, a PDF or a Word file, save it as UTF-8 text"
    return InputError(f"{file} is not UTF-8 text ({sign})", remedy)
