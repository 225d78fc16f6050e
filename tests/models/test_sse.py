from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phaseo_async import AgentStreamError
from phaseo_async.models import SSEReader

from .support import APIS, read_bytes, says

LINE = st.text(st.sampled_from("ab :{\u2028\u0085\x0b\x0c\ufeffé🌍"), max_size=8)
EVENTS = st.lists(st.tuples(st.sampled_from(["", "x.y"]), st.lists(LINE, min_size=1, max_size=3)))


@given(EVENTS, st.data())
def test_every_legal_framing_reads_the_same(events, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    lines = []
    for name, texts in events:
        fields = [f"data:{' ' if text[:1] == ' ' else pick('', ' ')}{text}" for text in texts]
        others = [pick(": note", "id: 1", "retry: 5", "odd", None), name and f"event: {name}"]
        for other in filter(None, others):
            fields.insert(data.draw(st.integers(0, len(fields))), other)
        lines += [*fields, "", *pick([], [""], [": ping", ""])]
    body = pick("", "\ufeff")
    for line in lines:
        # A CR and then an LF would be one ending.
        body += line + pick("\r\n", "\r", *([] if not line and body[-1:] == "\r" else ["\n"]))
    raw = body.encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(raw)))))

    wanted = [(name, "\n".join(texts).encode()) for name, texts in events]
    for edges in ([0, *cuts, len(raw)], range(len(raw) + 1)):
        reader = SSEReader()
        assert [event for a, b in pairwise(edges) for event in reader.feed(raw[a:b])] == wanted


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_a_response_reads_the_same_one_byte_at_a_time(api, ending):
    body = says(api, "a@", "b").replace(b"@", "\u2028\u0085🌍".encode())
    body = b"\xef\xbb\xbf" + body.replace(b"\n", ending).rstrip()
    reading = read_bytes(api, [bytes([byte]) for byte in body])
    assert reading.streamed() == reading.message.text == "a\u2028\u0085🌍b"


@pytest.mark.parametrize("size", [1, 7, 200])
def test_the_limit_is_exact_however_an_event_is_split(size):
    def feed(length):
        reader, body = SSEReader(100), b"data: " + b"x" * (length - 6) + b"\n\n"
        return [e for at in range(0, len(body), size) for e in reader.feed(body[at : at + size])]

    assert len(feed(100)) == 1
    with pytest.raises(AgentStreamError, match="100 bytes"):
        feed(101)
