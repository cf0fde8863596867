"""Reading a zip, also one whose writer died before it wrote the central directory."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from trajstore._formats.gtar.members import Item, Members, checked
from trajstore._storage.local import LocalFile
from trajstore.errors import DamageError

_MAGIC = b"PK\x03\x04"
_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_DESCRIPTOR = b"PK\x07\x08"
_SIZES_FOLLOW, _UTF_8 = 0x8, 0x800
_PIECE = 1 << 16
_DEFLATE_EXPANSION = 1032


class _Where(NamedTuple):
    header: int
    method: int
    packed_size: int
    crc: int


class ZipMembers(Members):
    def __init__(self, path: str, name: str) -> None:
        self._file = LocalFile(path, name)
        try:
            with zipfile.ZipFile(path) as archive:
                infos = archive.infolist()
            self.items = [_item(info) for info in infos if not info.is_dir()]
            # An appender that died has overwritten the directory's start, but maybe not its end.
            if infos and min(info.header_offset for info in infos) != 0:
                raise zipfile.BadZipFile
        except (zipfile.BadZipFile, ValueError, OSError, NotImplementedError, IndexError):
            self.was_closed = False
            self.items = list(self._scan())

    def _scan(self) -> Iterator[Item]:
        offset = 0
        while (header := self._header(offset)) is not None:
            name, start, flags, method, crc, packed_size, size = header
            following = start + packed_size
            if flags & _SIZES_FOLLOW:
                measured = self._measure(start, method)
                if measured is None:
                    return
                crc, packed_size, size, following = measured
            if following > self._file.size():
                return
            yield Item(name, size, _Where(offset, method, packed_size, crc))
            offset = following

    def _header(self, offset: int) -> tuple[str, int, int, int, int, int, int] | None:
        data = self._file.read(offset, _LOCAL.size)
        if len(data) < _LOCAL.size or not data.startswith(_MAGIC):
            return None
        _, _, flags, method, _, _, crc, packed_size, size, name_size, extra = _LOCAL.unpack(data)
        name = self._file.read(offset + _LOCAL.size, name_size).decode("utf-8", "surrogateescape")
        return name, offset + _LOCAL.size + name_size + extra, flags, method, crc, packed_size, size

    def _measure(self, start: int, method: int) -> tuple[int, int, int, int] | None:
        """Return a member's CRC, packed size, size and end, from the descriptor that follows it.

        The right descriptor is the one that states its own distance from `start`.
        """
        at = start
        while len(piece := self._file.read(at, _PIECE + 28)) >= 16:
            found = -1
            while 0 <= (found := piece.find(_DESCRIPTOR, found + 1)) < _PIECE:
                for layout in ("<III", "<IQQ"):
                    end = found + 4 + struct.calcsize(layout)
                    if end > len(piece) or not b"PK".startswith(piece[end : end + 2]):
                        continue
                    crc, packed_size, size = struct.unpack_from(layout, piece, found + 4)
                    plausible = size == packed_size if method == zipfile.ZIP_STORED else size > 0
                    if packed_size == at + found - start and (plausible or crc == 0):
                        return crc, packed_size, size, at + end
            at += _PIECE
        return None

    def read(self, item: Item) -> bytes:
        where, name = item.where, self._file.name
        header = self._header(where.header) if 0 <= where.header < self._file.size() else None
        try:
            if header is None or where.packed_size > self._file.size():
                raise zlib.error("its header is damaged")
            data = self._file.read(header[1], where.packed_size)
            if where.method == zipfile.ZIP_DEFLATED and item.size:
                most = min(item.size, _DEFLATE_EXPANSION * len(data) + 1)
                data = zlib.decompressobj(-15).decompress(data, most)
            elif item.size == 0:
                data = b""
            if zlib.crc32(data) != where.crc:
                raise zlib.error("checksum mismatch")
        except zlib.error as error:
            raise DamageError(f"{name}: {item.name!r} at byte {where.header}: {error}.") from None
        return checked(name, item, data)

    def close(self) -> None:
        self._file.close()


def _item(info: zipfile.ZipInfo) -> Item:
    name = info.filename
    if not info.flag_bits & _UTF_8:
        name = name.encode("cp437").decode("utf-8", "surrogateescape")
    where = _Where(info.header_offset, info.compress_type, info.compress_size, info.CRC)
    return Item(name, info.file_size, where)
