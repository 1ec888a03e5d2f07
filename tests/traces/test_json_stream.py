import gzip
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchx_prof.traces.chunks import Chunks
from torchx_prof.traces.json_scan import MAX_DEPTH, Incomplete, value_end
from torchx_prof.traces.json_stream import MAX_EVENT_BYTES, EventStream
from torchx_prof.traces.model import Unreadable

PIECES = ["},{", '}, {"ph":', '"', "\\", "]", "}]}", "{", "[", '"traceEvents": [', "é", "\n", "a"]
texts = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
values = st.recursive(
    st.integers(-9, 9) | texts | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
events = st.lists(st.fixed_dictionaries({"name": texts, "args": values}), max_size=8)
indents = st.sampled_from([None, 1])


def in_pieces(data, size):
    return (data[at : at + size] for at in range(0, len(data), size))


def read(chunks):
    stream = EventStream(chunks, msgspec.json.decode)
    return [event for batch in stream for event in batch], stream


@given(events, texts, values, indents, st.integers(1, 200))
def test_any_cut_gives_what_json_loads_gives(listed, before, after, indent, size):
    document = {"first": before, "traceEvents": listed, "last": [after, after]}
    found, stream = read(in_pieces(json.dumps(document, indent=indent, ensure_ascii=False).encode(), size))
    assert found == listed
    assert (stream.closed, stream.dropped, stream.repaired) == (True, 0, 0)
    assert (stream.member("first"), stream.member("last")) == (before, [after, after])


@given(events, st.integers(0, 400), st.integers(1, 60))
def test_a_truncated_file_gives_exactly_its_whole_events(listed, kept, size):
    head = b'{"traceEvents": ['
    body = ", ".join(map(json.dumps, listed)).encode()[:kept]
    whole = [
        event for n, event in enumerate(listed) if len(", ".join(map(json.dumps, listed[: n + 1]))) <= kept
    ]
    found, stream = read(in_pieces(head + body, size))
    assert found == whole
    assert (stream.closed, stream.dropped) == (False, 0)


@given(st.lists(values, max_size=3), indents)
def test_a_value_ends_where_json_says(value, indent):
    data = json.dumps(value, indent=indent).encode()
    assert value_end(b"  " + data + b', "more"]', 2) == len(data) + 2
    for length in range(1, len(data)):
        with pytest.raises(Incomplete):
            value_end(data[:length], 0)


@pytest.mark.parametrize("size", [1, 7, 4096])
@pytest.mark.parametrize(
    ("raw", "meant"),
    [
        (b"f\xff\xfeg", "f\ufffd\ufffdg"),
        (b'<string>(1): say "hi"', '<string>(1): say "hi"'),
        (b'one " quote {', 'one " quote {'),
        (b"C:\\data\\x.py\\", "C:\\data\\x.py\\"),
        (b"two\nlines\x01", "two\nlines\x01"),
    ],
)
def test_a_name_that_pytorch_left_unescaped_is_repaired(raw, meant, size):
    listed = b",\n".join(
        b'{"ph": "X", "name": "%b", "pid": 1, "args": {}}' % name for name in (b"a", raw, b"z")
    )
    found, stream = read(in_pieces(b'{"traceEvents": [%b]}' % listed, size))
    assert [event["name"] for event in found] == ["a", meant, "z"]
    assert (stream.repaired, stream.dropped, stream.closed) == (1, 0, True)


def test_an_event_beyond_repair_is_dropped_and_counted():
    found, stream = read(
        [b'{"traceEvents": [{"ph": 1}, {"ph": 2, "args": {"x": "a"b"}}, {"ph": nan}, {"ph": 4}]}']
    )
    assert (found, stream.dropped) == ([{"ph": 1}, {"ph": 4}], 2)


def test_an_endless_event_is_refused_at_the_limit():
    served = 0

    def endless():
        nonlocal served
        yield b'{"traceEvents": [{"name": "'
        while True:
            served += 65536
            yield b"x" * 65536

    with pytest.raises(Unreadable, match="larger than 4 MiB"):
        read(endless())
    assert served <= MAX_EVENT_BYTES + 2 * 65536


def test_an_event_at_the_limits_is_read():
    deep = b"[" * (MAX_DEPTH - 1) + b"]" * (MAX_DEPTH - 1)
    data = b'{"traceEvents": [{"name": "%b", "args": %b}]}' % (b"x" * (MAX_EVENT_BYTES - 1000), deep)
    found, _ = read(in_pieces(data, 1 << 17))
    assert len(found[0]["name"]) == MAX_EVENT_BYTES - 1000


def test_deep_nesting_is_refused():
    with pytest.raises(Unreadable, match="deeper than 256"):
        read([b'{"traceEvents": [{"args": %b%b}, {}]}' % (b"[" * 100_000, b"]" * 100_000)])


def test_gzip_comes_in_bounded_pieces_and_tells_of_an_early_end(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(gzip.compress(b"a" * 100_000) + gzip.compress(b"b" * 10))
    chunks = Chunks(path, 1000)
    pieces = list(chunks)
    assert (b"".join(pieces), max(map(len, pieces)), chunks.damage) == (
        b"a" * 100_000 + b"b" * 10,
        1000,
        None,
    )
    path.write_bytes(path.read_bytes()[:60])
    assert set(b"".join(chunks)) == {ord("a")}
    assert chunks.damage == "its gzip data ends early"
