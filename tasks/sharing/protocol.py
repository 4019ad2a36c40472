"""The server's side of Redis's protocol, version 2: reading a command, and writing an answer."""

from io import BufferedIOBase
from typing import Any

from redis.exceptions import OutOfMemoryError, ReadOnlyError, ResponseError

# The largest command publishes a model's tokenizer, which has up to 35 MB.
MAX_COMMAND_BYTES = 2**27
MAX_ARGUMENTS = 2**20
MAX_LENGTH_LINE = 16
# The client library takes these codes off the messages.
ERROR_CODES: dict[type, str] = {OutOfMemoryError: "OOM", ReadOnlyError: "READONLY"}


class ProtocolError(Exception):
    """What was sent is no command, or too large a one."""


def read_command(stream: BufferedIOBase) -> list[bytes]:
    """Raise EOFError once the stream has ended. hiredis's reader has no limit on sizes."""
    command, room = [], MAX_COMMAND_BYTES
    for _ in range(_read_length(stream, b"*", MAX_ARGUMENTS)):
        size = _read_length(stream, b"$", room)
        room -= size
        command.append(stream.read(size))
        if not stream.read(2):
            raise EOFError
    return command


def _read_length(stream: BufferedIOBase, mark: bytes, most: int) -> int:
    if not (line := stream.readline(MAX_LENGTH_LINE)):
        raise EOFError
    if line[:1] != mark or not line[1:-2].isdigit():
        raise ProtocolError("it is not Redis's protocol")
    if (length := int(line[1:-2])) > most:
        raise ProtocolError(
            f"a command may have {MAX_ARGUMENTS:,} arguments and {MAX_COMMAND_BYTES:,} bytes"
        )
    return length


def pack_answer(answer: Any) -> bytes:
    match answer:
        case bytes():
            return b"$%d\r\n%b\r\n" % (len(answer), answer)
        case int():
            return b":%d\r\n" % answer
        case list():
            return b"*%d\r\n%b" % (len(answer), b"".join(map(pack_answer, answer)))
        case ResponseError():
            return pack_error(ERROR_CODES.get(type(answer), "ERR"), str(answer))
    return b"$-1\r\n"


def pack_error(code: str, message: str) -> bytes:
    return f"-{code} {' '.join(message.split())}\r\n".encode(errors="replace")
