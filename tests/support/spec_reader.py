"""A second reader, written from docs/format.md alone. It must never import trajstore."""

import json
import math
import struct
from collections import defaultdict, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import xxhash
import zstandard

digest = xxhash.xxh3_64_intdigest

NOTE, ROOT, NODE, TABLE, SCHEMA, TREE = 1, 2, 3, 4, 5, 9
TRAILER = struct.Struct("<8s16sQQQQQ QIQ QIQ IIQQ")
RECORD = struct.Struct("<BBH IIII II QQQ d")
CHUNK = struct.Struct("<QIQ")

Trailer = namedtuple("Trailer", "offset start previous synced note index body")
Record = namedtuple("Record", "codec bases chunk_size chunks size digest")


def read(path, met=None, base=None):
    """Return {group: [(label, metrics, {(role, name): array}), ...]}.

    The set `met` gains each feature of the format that was decoded, such as ("stream", 3).
    `base` has the arrays of a base model, by name.
    """
    archive = Archive(Path(path).read_bytes(), set() if met is None else met)
    archive.base = base
    lists = archive.index(archive.last_trailer())
    if lists["!stretches"]:
        return read_stretches(path, archive)
    latest = {row["name"]: (row.get("!group", at), row) for at, row in enumerate(lists["groups"])}
    numbers = {name: number for name, (number, _) in latest.items() if number is not None}
    for name, number in numbers.items():
        key = latest[name][1].get("key", name)
        for row in (one for one in lists[f"frames/{number}"] if "table" in one):
            head, _ = archive.table(row["table"])
            own = head.get("group_key", head.get("group_name", key))
            check(own == key, "a frame names another group")
    return {
        name: archive.frames(lists[f"frames/{number}"], lists[f"supplements/{number}"])
        for name, number in numbers.items()
    }


def read_stretches(path, main):
    folder = Path(f"{path}.stretches", main.id.hex()[:16])
    catalogue = Archive((folder / f"{(folder / 'current').read_text()}.tar").read_bytes(), main.met)
    lists = catalogue.index(catalogue.last_trailer())

    def file_of(row):
        if (place := row.get("!stretch")) is None:
            return main
        own = (folder / f"{place['name']}.tar").read_bytes()
        continued = Archive(main.data[: place["start"]] + own[1024:], main.met)
        continued.base = main.base
        return continued

    latest = {row["name"]: row.get("!group", at) for at, row in enumerate(lists["groups"])}
    return {
        name: main.frames(lists[f"frames/{number}"], lists[f"supplements/{number}"], file_of)
        for name, number in latest.items()
        if number is not None
    }


def check(condition, problem):
    if not condition:
        raise ValueError(problem)


def is_known(name):
    required = ("!trees", "!group", "!stretches", "!stretch", "!count")
    return not name.startswith("!") or name in required or name.startswith("!tags/")


def parse(text):
    def known(fields):
        check(all(map(is_known, fields)), "unknown required field")
        return fields

    return json.loads(text.decode("ascii"), object_hook=known)


def unzstd(frame, size):
    content = zstandard.ZstdDecompressor().decompressobj().decompress(frame)
    check(len(content) == size, "wrong size of a zstd frame")
    return content


class Archive:
    def __init__(self, data, met):
        self.data, self.met, self.decoded = data, met, {}
        self.id = self.header()

    def header(self):
        magic, version, features, identity, total = struct.unpack_from("<8sII16sQ", self.data, 512)
        check(total == digest(self.data[512:544]), "wrong checksum of the header")
        check(
            (magic, features) == (b"\x89TRAJ\r\n\x1a", 0) and version in (1, 2, 3), "unknown format"
        )
        return identity

    def trailer(self, offset):
        """The trailer at this offset, or None if it is not valid."""
        magic, identity, own, *rest, total = TRAILER.unpack_from(self.data, offset)
        if (magic, identity, own) != (b"\x89TRAJEND", self.id, offset):
            return None
        found = Trailer(own, *rest[:3], note=rest[4:7], index=rest[7:10], body=rest[12])
        return found if total == digest(self.data[offset : offset + 120]) else None

    def is_whole(self, trailer):
        body, at = xxhash.xxh3_64(), trailer.start
        while at < trailer.offset:
            header = self.data[at : at + 512]
            try:
                end = at + 512 + math.ceil(int(header[124:136].strip(b" \0"), 8) / 512) * 512
            except ValueError:
                return False
            body.update(self.data[at + 512 : min(end, trailer.offset)] + header)
            at = end
        return body.intdigest() == trailer.body

    def last_trailer(self):
        ends = range(1024, len(self.data) + 1, 512)
        valid = [trailer for end in ends if (trailer := self.trailer(end - 128))]
        synced, last = max(trailer.synced for trailer in valid), None
        for trailer in valid:
            if trailer.previous != (last.offset if last else 0) or not self.is_whole(trailer):
                check(last and trailer.start >= synced, "damage in a trusted commit")
                self.met.add(("commit", "torn"))
                break
            last = trailer
        return last

    def fetch(self, ref):
        offset, length, checksum = ref
        content = self.data[offset : offset + length]
        check(digest(content) == checksum, f"wrong checksum at {offset}")
        return content

    def page(self, ref, kind):
        page = self.fetch(ref)
        found, compressed, zero, size = struct.unpack_from("<BBHI", page)
        check((found, zero) == (kind, 0) and compressed < 2, "wrong kind of page")
        payload = unzstd(page[8:], size) if compressed else page[8:]
        check(len(payload) == size, "wrong size of a page")
        self.met.add(("page", kind))
        return payload if kind == TABLE else parse(payload)

    def index(self, trailer):
        lists, notes, root = defaultdict(list), [], trailer.index
        if any(root):
            page = self.page(root, ROOT)
            older = {
                key.partition(" ")[2]: head
                for key, head in self.items(page.get("!trees", [None])[0])
            }
            for name, head in (older | page["lists"]).items():
                lists[name] = self.rows(head)
        while trailer.start > root[0]:  # Stops at the root's own commit, or at commit 0.
            if any(trailer.note):
                notes.append(self.page(trailer.note, NOTE))
            trailer = self.trailer(trailer.previous)
        for note in reversed(notes):
            for name, row in note["rows"]:
                check(is_known(name), "unknown required list")
                lists[name].append(row)
        return lists

    def items(self, ref):
        node = self.page(ref, TREE) if ref else {"level": 0, "items": []}
        if not node["level"]:
            return node["items"]
        return [item for _, child in node["items"] for item in self.items(child)]

    def stripes(self):
        """Checks each, and gives the bytes that it covers."""
        for end in range(1024, len(self.data) + 1, 512):
            if (trailer := self.trailer(end - 128)) and self.data[end - 24] & 2:
                start, block, lanes, total = struct.unpack_from("<QIIQ", self.data, end - 152)
                stop = trailer.start + 512 + block * lanes
                blocks = [self.data[at : min(at + block, stop)] for at in range(start, stop, block)]
                table = b"".join(struct.pack("<I", digest(one) % 2**32) for one in blocks)
                check(self.data[stop:].startswith(table), "wrong checksum of a block")
                check(digest(table + self.data[end - 152 : end - 136]) == total, "wrong stripe")
                for lane in range(lanes):
                    rows = [
                        np.frombuffer(one.ljust(block, b"\0"), "u1") for one in blocks[lane::lanes]
                    ]
                    check(not np.bitwise_xor.reduce(rows).any(), "wrong parity")
                yield range(start, stop)

    def rows(self, tree):
        rows = []
        for level, count, ref in tree.get("nodes", []):
            node = self.page(ref, NODE)
            check(all(child[0] < level for child in node.get("nodes", [])), "wrong level")
            self.met.add(("node", "inner" if "nodes" in node else "leaf"))
            rows += (under := self.rows(node))
            check(len(under) == count, "wrong number of rows")
        return rows + tree.get("rows", [])

    def frames(self, rows, supplements, file_of=None):
        rows, added = list(rows), defaultdict(list)
        for supplement in supplements:
            self.met.add(("supplement", supplement["kind"]))
            if supplement["kind"] == "supersede":
                rows[supplement["position"]] = supplement["frame"]
            elif supplement["kind"] == "values":
                added[supplement["id"]].append(supplement["table"])
            elif supplement["kind"] == "drop":
                start, count = supplement["position"], supplement["!count"]
                rows[start : start + count] = [None] * count
        return [
            (file_of(row) if file_of else self).frame(row, added[row["id"]]) for row in rows if row
        ]

    def frame(self, row, added):
        tensors = self.tensors(row["table"])
        weights = sorted(t[2] for (role, _), t in tensors.items() if role == "weight")
        joined = b"".join(struct.pack("<Q", total) for total in weights)
        check(digest(joined) == row["digests"][0], "wrong digest of a frame")
        for table in added:
            tensors.update(self.tensors(table))
        arrays = {(role, name): array for (role, _), (name, array, _) in tensors.items()}
        return row["label"], row.get("metrics", {}), arrays

    def tensors(self, ref):
        """{(role, key): (name, array, digest)} of one table, by its schema."""
        head, records = self.table(ref)
        schema, tensors = self.page(head["schema"], SCHEMA)["tensors"], {}
        for slot, (tensor, record) in enumerate(zip(schema, records, strict=True)):
            self.met.add(("codec", record.codec))
            content = self.content(ref, tensor.get("alias_of", slot), tensor["dtype"])
            check(digest(content) == record.digest, "wrong digest of a tensor")
            key, array = tensor["key"], to_array(content, tensor["dtype"], tensor["shape"])
            tensors[tensor.get("role", "weight"), key] = (
                tensor.get("name", key),
                array,
                record.digest,
            )
        return tensors

    def table(self, ref):
        payload = self.page(ref, TABLE)
        length, slots, count = struct.unpack_from("<III", payload)
        head, at = parse(payload[12 : 12 + length]), 12 + length
        end = at + RECORD.size * slots
        chunks, records = list(CHUNK.iter_unpack(payload[end : end + CHUNK.size * count])), []
        for fields in RECORD.iter_unpack(payload[at:end]):
            codec, used, _, *places, chunk_size, first, size, total = fields[:11]
            bases = [(head["bases"][places[2 * i]], places[2 * i + 1]) for i in range(used)]
            own = (
                chunks[first : first + math.ceil(size / chunk_size)]
                if 1 < codec < 6 and size
                else []
            )
            records.append(Record(codec, bases, chunk_size, own, size, total))
        return head, records

    def content(self, ref, slot, dtype):
        """The decoded bytes of one record."""
        word = word_size(dtype)
        if (ref[0], slot) not in self.decoded:
            record = self.table(ref)[1][slot]
            check(record.codec in (1, 6) or record.codec in CODECS, "unknown codec")
            bases = [self.content(*base, dtype) for base in record.bases]
            content = bases[0] if record.codec == 1 else b""
            if record.codec == 6:
                key = self.page(self.table(ref)[0]["schema"], SCHEMA)["tensors"][slot]["key"]
                name = key.split("/")[0].replace("%2F", "/").replace("%25", "%")
                content = self.base[name].astype(element_type(dtype)).tobytes()
            for number, chunk in enumerate(record.chunks):
                self.met.add(("chunk", number))
                start = number * record.chunk_size
                end = min(start + record.chunk_size, record.size)
                under = [np.frombuffer(base[start:end], f"<u{word}") for base in bases]
                source = Chunk(self.fetch(chunk), self.met)
                content += CODECS[record.codec](source, (end - start) // word, word, under, dtype)
            check((len(content), digest(content)) == (record.size, record.digest), "wrong digest")
            self.decoded[ref[0], slot] = content
        return self.decoded[ref[0], slot]


def element_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def word_size(name):
    if name in ("bytes", "str") or name[0] in "SU":
        return 1
    return element_type(name).itemsize // (2 if name.startswith("complex") else 1)


def to_array(content, name, shape):
    if name not in ("bytes", "str"):
        return np.frombuffer(content, element_type(name)).reshape(shape)
    array = np.empty(math.prod(shape), object)
    at = 8 * array.size
    for position, length in enumerate(struct.unpack_from(f"<{array.size}Q", content)):
        item, at = content[at : at + length], at + length
        array[position] = item.decode("utf-8", "surrogatepass") if name == "str" else item
    return array.reshape(shape)


class Chunk:
    """One stored chunk, consumed from its start."""

    def __init__(self, data, met):
        self.data, self.met, self.at = data, met, 0

    def take(self, count):
        self.at += count
        check(self.at <= len(self.data), "a chunk ends early")
        return self.data[self.at - count : self.at]

    def choice(self, what, options):
        value = self.take(1)[0]
        check(value < options, f"unknown {what} {value}")
        self.met.add((what, value))
        return value

    def stream(self, n):
        mode = self.choice("stream", 4)
        if mode == 0:
            return np.frombuffer(self.take(n), np.uint8)
        if mode == 2:
            (length,) = struct.unpack("<I", self.take(4))
            return np.frombuffer(unzstd(self.take(length), n), np.uint8)
        filled = np.full(n, self.take(1)[0], np.uint8)
        if mode == 3:
            mask = self.mask(n)
            filled[mask] = self.stream(int(mask.sum()))
        return filled

    def mask(self, n):
        return np.unpackbits(self.stream((n + 7) // 8), count=n).astype(bool)

    def planes(self, n, w):
        return np.stack([self.stream(n) for _ in range(w)], axis=1).view(f"<u{w}").reshape(n)

    def residuals(self, n, w):
        mask = self.mask(n) if self.choice("residuals", 2) else np.ones(n, bool)
        words = np.zeros(n, f"<u{w}")
        words[mask] = self.planes(int(mask.sum()), w) - np.frombuffer(b"\x80" * w, f"<u{w}")
        return words


def raw(chunk, n, w, bases, dtype):
    return chunk.take(n * w)


def lossless(chunk, n, w, bases, dtype):
    method = chunk.choice("method", 4)
    if method < 2:
        words = chunk.planes(n, w)
        return (words >> 1 | words << (8 * w - 1) if method else words).tobytes()
    start = bases[0] if method == 2 else guess(*bases, *struct.unpack("<f", chunk.take(4)))
    return (start + chunk.residuals(n, w)).tobytes()


def guess(newer, older, factor):
    kind, least = {4: (np.float32, 2.0**-80), 8: (np.float64, 2.0**-900)}[newer.itemsize]
    b, a = newer.view(kind), older.view(kind)
    with np.errstate(all="ignore"):
        result = (b - a) * kind(factor) + b
        usable = np.isfinite(result) & (np.abs(result) >= least)
    return np.where(usable, result.view(newer.dtype), newer)


def bounded(chunk, n, w, bases, dtype):
    used = chunk.choice("bounded", 4)
    if used == 3:
        return lossless(chunk, n, w, bases, dtype)
    width, factor, step = struct.unpack("<Bfd", chunk.take(13))
    exact = chunk.mask(n)
    words = chunk.planes(int(exact.sum()), w)
    counts = chunk.residuals(n, width).view(f"<i{width}")
    kind, least = (np.float64, 2.0**-900) if w == 8 else (np.float32, 2.0**-80)
    wide = [base.view(element_type(dtype)).astype(kind) for base in bases[:used]]
    start = wide[0] if wide else np.zeros(n, kind)
    if used == 2:
        start = guess(*(one.view(f"<u{one.itemsize}") for one in wide), factor).view(kind)
    start = np.where(np.isfinite(start) & (np.abs(start) >= least), start, kind(0))
    result = (counts.astype(kind) * kind(step) + start).astype(element_type(dtype)).view(f"<u{w}")
    result[exact] = words
    return result.tobytes()


class Bits:
    def __init__(self, chunk):
        self.chunk, self.left = chunk, []

    def bit(self):
        if not self.left:
            self.left = list(f"{self.chunk.take(1)[0]:08b}")
        return int(self.left.pop())

    def number(self):
        zeros = 0
        while not self.bit():
            zeros += 1
        return 2**zeros - 1 + sum(self.bit() << i for i in range(zeros))

    def signed(self):
        value = self.number()
        return -(value + 1) // 2 if value % 2 else value // 2


def slots(bits):
    """Each one's symbol, with its frequency and the slot's rank."""
    weights, flips = [0] * 4 * (bits.number() + 1), bits.number()
    for s in range(len(weights)):
        if s not in (2, 3) and (flips or s % 2 == 0):
            weights[s] = bits.signed() + (0 if s < 4 else weights[s - (2 if s & 2 else 4)])
    unit = (2048 - sum(w > 0 for w in weights)) * 2**20 // (sum(w * w for w in weights) or 1)
    frequencies = [w and 1 + w * w * unit // 2**20 for w in weights]
    frequencies[weights.index(max(weights))] += 2048 - sum(frequencies)
    return [(s, f, rank) for s, f in enumerate(frequencies) for rank in range(f)]


def plane(chunk, exponents, is_zero, trend=None):
    bits, n = Bits(chunk), len(exponents)
    shift, by_exponent, width, phase, has_rows, has_columns = (bits.number() for _ in range(6))
    low, high, start, folds, coarse, most_plain = (bits.number() for _ in range(6))
    width, low, high, start, base = (
        width + 16,
        low - 16,
        low - 16 + high,
        low - 16 + start,
        bits.signed(),
    )
    rows = np.array([has_rows and bits.signed() for _ in range(math.ceil((n + phase) / width))])
    columns = np.array([has_columns and bits.signed() for _ in range(width)])
    row, column = np.divmod(np.arange(n) + phase, width)
    levels = base + rows[row] + columns[column] - 2 * by_exponent * exponents
    levels = np.where(is_zero, low, levels).clip(low, high).tolist()
    numbers = {
        level: (level - low - 2 * min(max((level - start) // 2, 0), folds)) // 2**coarse
        for level in range(low, high + 1)
    }
    table_count = max(numbers.values()) + 1
    tables = [slots(bits) for _ in range(table_count * (2 if trend else 1))]
    has_moved, is_down = trend or (np.zeros(n, bool), np.zeros(n, bool))
    lanes, length = 2 ** bits.number(), bits.number()
    states = list(struct.unpack(f"<{lanes}I", chunk.take(4 * lanes)))
    words, changes = list(struct.unpack(f"<{length}H", chunk.take(2 * length)))[::-1], []
    chunk.met.update({("rows", has_rows), ("columns", has_columns), ("folds", folds > 0)})

    def keep(lane, state):
        states[lane] = state if state >= 65536 else state * 65536 + words.pop()

    for first in range(0, n, lanes):
        group = []
        for lane, level in enumerate(levels[first : first + lanes]):
            number = numbers[level] + table_count * int(has_moved[first + lane])
            symbol, frequency, rank = tables[number][states[lane] % 2048]
            keep(lane, frequency * (states[lane] // 2048) + rank)
            token, count = symbol // 4, min(max(level // 2 - 1, 0), most_plain)
            lead = token - 1
            if token > 8:
                lead, count = 2 + (token - 1) % 2, count + (token - 5) // 2
            count = count if token else 0
            group.append([symbol, count, lead * 2**count + 1])
        for skipped in (0, 16):
            for lane, one in enumerate(group):
                if one[1] > skipped:
                    state, value = divmod(states[lane], 2 ** min(one[1] - skipped, 16))
                    one[2] += value << skipped
                    keep(lane, state)
        changes += [
            (((-size if s & 2 else size) << shift) + (s << 31)) % 2**32 for s, _, size in group
        ]
    check(not words and set(states) == {65536}, "a stream does not end with its elements")
    changes = np.array(changes, "u4")
    return np.where(is_down, -changes, changes)


def number_list(bits, count):
    if not count:
        return []
    k, wide, highs = bits.number(), bits.number(), []
    bits.chunk.met.add(("wide list", wide))
    for _ in range(count):
        highs.append(0)
        while not bits.bit():
            highs[-1] += 1
    plain = [sum(bits.bit() << i for i in range(k + q * wide)) for q in highs]
    return [(2**q - 1 if wide else q) * 2**k + x for q, x in zip(highs, plain, strict=True)]


def positions(bits, count):
    return np.cumsum([gap + 1 for gap in number_list(bits, count)], dtype=int) - 1


def exponent_bits(w, dtype):
    return {1: 5 if "_e5" in dtype else 4, 2: 5 if dtype == "float16" else 8, 4: 8, 8: 11}[w]


def sparse(chunk, w, base, dtype):
    bits, padding = Bits(chunk), 32 - 8 * w
    words = base.astype("i8") << padding
    exponents = words % 2**31 >> 31 - exponent_bits(w, dtype)
    shift, small, more = (bits.number() for _ in range(3))
    chunk.met.add(("bands", small + more > 0))
    for is_member in (exponents < small, (small <= exponents) & (exponents < small + more), None):
        if count := bits.number():
            places = positions(bits, count)
            places = places if is_member is None else np.flatnonzero(is_member)[places]
            moves = np.array([-1 if bits.bit() else 1 for _ in range(count)])
            far = positions(bits, bits.number())
            moves[far] *= np.array(number_list(bits, len(far)), int) + 2
            words[places] += moves << shift
    return (words % 2**32 >> padding).astype(f"<u{w}")


def modelled(chunk, n, w, bases, dtype):
    first = chunk.choice("modelled", 23)
    if first == 8:
        return chunk.take(n * w)
    if first == 9:
        return sparse(chunk, w, bases[0], dtype).tobytes()
    both, bases = bases if first >= 16 else None, bases[: first % 4]
    factor = struct.unpack("<f", chunk.take(4))[0] if len(bases) == 2 else None
    return (steps if first & 4 else exact)(chunk, n, w, bases, factor, dtype, both).tobytes()


def exact(chunk, n, w, bases, factor, dtype, both):
    wide, size = ("u8", 64) if w == 8 else ("u4", 32)
    padding, rest = (np.array(value, wide) for value in (size - 8 * w, 2 ** (size - 1) - 1))
    if bases:
        start = (guess(*bases, factor) if len(bases) == 2 else bases[0]).astype(wide) << padding
        bits = exponent_bits(w, dtype)
        known = ((start & rest) >> np.array(size - 1 - bits, wide)).astype(int), start & rest == 0
    else:
        start = np.full(n, int.from_bytes(chunk.take(4), "little") << size - 32, wide)
        known = np.zeros(n, int), np.zeros(n, bool)
    b, a = (base.astype("i8") % 2 ** (8 * w - 1) for base in both) if both else (0, 0)
    change = plane(chunk, *known, both and (b != a, b < a))
    if w == 8:
        change = change.astype("u8") * 2**32 + plane(chunk, *known).view("i4").astype("u8")
    words = start + change
    if not bases:
        words = np.where((words & rest == 0) | (words & rest == start), words ^ start, words)
    return (words >> padding).astype(f"<u{w}")


def steps(chunk, n, w, bases, factor, dtype, both):
    step, count = struct.unpack("<fI", chunk.take(8))
    listed = np.frombuffer(chunk.take(count * w), f"<u{w}")
    kind, least = (np.float64, 2.0**-900) if w == 8 else (np.float32, 2.0**-80)
    start, is_zero = np.zeros(n, kind), np.zeros(n, bool)
    with np.errstate(all="ignore"):
        if wide := [base.view(element_type(dtype)).astype(kind) for base in bases]:
            start, is_zero = wide[0], wide[0] == 0
            if len(wide) == 2:
                start = guess(*(one.view(f"<u{one.itemsize}") for one in wide), factor).view(kind)
            start = np.where(np.isfinite(start) & (np.abs(start) >= least), start, kind(0))
            start = np.where(is_zero, wide[0], start)
        b, a = (base.view(element_type(dtype)).astype(kind) for base in both) if both else (0, 0)
        trend = both and (abs(b - a) > step / 2, b - a < -step / 4096)
        change = plane(chunk, np.zeros(n, int), is_zero, trend)
        values = np.where(change, change.view("i4").astype(kind) * kind(step) + start, start)
        words = values.astype(element_type(dtype)).view(f"<u{w}")
    for mark, value in enumerate([0, 2 ** (8 * w - 1), listed]):
        words[change == 2**31 + mark] = value
    return words


# A codec turns one chunk into n words of w bytes, given the same words of each base.
CODECS = {2: raw, 3: lossless, 4: bounded, 5: modelled}
