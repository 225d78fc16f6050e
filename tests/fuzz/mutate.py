"""Seeded damage to valid input: to its JSON structure, and to its bytes."""

import copy
import random

import msgspec
from msgspec import Raw

_ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 2**31, 2**63, 0.5, -1e308, 1e308),
    *("", " ", "x", "\0", "a/b", "\r\n\r\n", "\u2028", "😀", "x" * 5000, "{", "[]", '{"a":1}'),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "2030-01-01T00:00:00"),
    *([], [[]], [{}], [None], ["x"], [0, 10**6], {}, {"type": []}, {"type": "text"}, {"": ""}),
    # What no encoder would write.
    *map(Raw, (b'"\\ud800"', b'"\\udc00x"', b'"\xff"', b'"\n"', b"NaN", b"-Infinity", b"1e999")),
    *map(Raw, (b"9" * 30, b"9" * 400, b"9" * 5000, b'{"a":1,"a":[]}', b'{"\\ud800":1}')),
)
_ODD_BYTES = (
    *(b"\0", b"\xff", b"\xc3", b"\xef\xbb\xbf", b"\r", b"\n", b"\n\n", b"\r\n", b":", b" "),
    *(b'"', b"\\", b"\\u", b"{", b"}", b"[", b"]", b",", b"-", b"e9", b"data:", b"event:"),
)
# Around the depths at which pydantic, `copy`, and recursion of 1, 2 or 3 frames a level give up.
_DEPTHS = (30, 127, 129, 200, 250, 260, 330, 480, 600, 900, 940, 960, 970, 980, 1100, 20_000)


class Mutator(random.Random):
    """`size` counts the bytes that it has handed out."""

    size = 0

    def chance(self, probability):
        return self.random() < probability

    def json(self, value):
        """The encoding of a value, damaged in its structure, its bytes or both."""
        by_structure = self.chance(0.8)
        data = encode(self.structure(value) if by_structure else value)
        return self.bytes(data) if not by_structure or self.chance(0.1) else self.counted(data)

    def frames(self, frames):
        """A damaged stream of server-sent events."""
        by_structure = self.chance(0.8)
        frames = self.structure(frames) if by_structure else frames
        data = b"".join(map(self._frame, frames if isinstance(frames, list) else [frames]))
        return self.bytes(data) if not by_structure or self.chance(0.1) else self.counted(data)

    def structure(self, value):
        root = [copy.deepcopy(value)]
        for _ in range(self.choice((1, 1, 1, 2, 2, 3, 6))):
            places = list(_places(root))
            parent, key = self.choice(places)
            donor, donor_key = self.choice(places)
            self._change(parent, key, copy.deepcopy(donor[donor_key]), removable=parent is not root)
        return root[0]

    def bytes(self, data):
        data = bytearray(data)
        for _ in range(self.choice((1, 1, 2, 4))):
            start = self.randint(0, len(data))
            end = start + self.choice((0, 1, 1, 2, 10, 100, len(data)))
            match self.randrange(4):
                case 0:
                    del data[start:end]
                case 1:
                    data[start:end] = self.choice(_ODD_BYTES)
                case 2:
                    data[start : start + 1] = self.randbytes(1)
                case 3:
                    data[start:start] = data[start:end][:2000] * self.choice((1, 2, 50))
        return self.counted(bytes(data))

    def chunks(self, data):
        cuts = sorted(self.randint(0, len(data)) for _ in range(self.choice((0, 1, 5, 30))))
        return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]

    def counted(self, data):
        self.size += len(data)
        return data

    def _change(self, parent, key, borrowed, *, removable):
        old, in_list = parent[key], isinstance(parent, list) and removable
        match self.randrange(10):
            case 0 if removable:
                del parent[key]
            case 1 if in_list:
                parent[key:key] = [copy.deepcopy(old) for _ in range(self.choice((1, 1, 20)))]
            case 2 if in_list:
                parent.insert(self.randint(0, len(parent) - 1), parent.pop(key))
            case 3:
                parent[key] = borrowed
            case 4 if isinstance(old, dict) and isinstance(borrowed, dict):
                old.update(borrowed)
            case 5:
                parent[key] = self._nested()
            case 6 if isinstance(old, dict):
                old["extra"] = self._nested() if self.chance(0.5) else self.choice(_ODD_VALUES)
            case 6 if isinstance(old, str):
                parent[key] = self.bytes(old.encode()).decode(errors="replace")
            case _:
                parent[key] = copy.deepcopy(self.choice(_ODD_VALUES))

    def _nested(self):
        depth = self.choice(_DEPTHS) + self.randrange(-5, 15)
        opening, closing = self.choice(((b"[", b"]"), (b'{"a":', b"}")))
        text = opening * depth + b"1" + closing * depth
        return text.decode() if self.chance(0.15) else Raw(text)

    def _frame(self, frame):
        name = frame.get("type") if isinstance(frame, dict) else None
        head = f"event: {name}\n".encode() if isinstance(name, str) and self.chance(0.7) else b""
        return head + b"data: " + (b"[DONE]" if frame == "[DONE]" else encode(frame)) + b"\n\n"


encode = msgspec.json.encode


def _places(value):
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from _places(value[key])
