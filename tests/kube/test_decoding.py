import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from citadel.kube.decoding import decode_lines, decode_list, decode_object
from tests.testbed.gate import JSON

MIB = 2**20
OBJECTS = st.lists(st.dictionaries(st.text(max_size=4), JSON, max_size=3), max_size=4)


async def in_chunks(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]


@given(OBJECTS, st.integers(1, 40), st.sampled_from([None, 2]))
async def test_a_list_reads_the_same_wherever_it_is_split(items, size, indent):
    whole = {"items": items, "metadata": {"resourceVersion": "7"}}
    data = json.dumps({"kind": "List", **whole}, ensure_ascii=False, indent=indent).encode()
    assert await decode_list(in_chunks(data, size), MIB, dict) == whole


@given(OBJECTS, st.integers(1, 40))
async def test_a_watch_reads_the_same_wherever_it_is_split(events, size):
    data = "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in events).encode()
    assert [event async for event in decode_lines(in_chunks(data, size), MIB)] == events


async def test_a_list_that_is_cut_anywhere_is_never_taken_for_a_shorter_one():
    data = b'{"metadata":{},"items":[{"a":"}]}"},{"b":[1]}]}'
    for end in range(len(data)):
        with pytest.raises(ValueError, match=r"."):
            await decode_list(in_chunks(data[:end], 5), MIB, dict)


async def test_the_limit_is_on_each_object_and_not_on_the_list():
    data = json.dumps({"items": [{"a": "x" * (MIB - 20)}] * 5}).encode()
    assert await decode_list(in_chunks(data, 4096), MIB, len) == {"items": [1] * 5}


async def test_an_object_without_end_is_refused_at_the_limit():
    async def endless():
        for chunk in itertools.chain([b'{"items":[{"a":"'], itertools.repeat(b"x" * 4096, 1000)):
            yield chunk

    with pytest.raises(ValueError, match="over the limit of 1 MiB"):
        await decode_list(endless(), MIB, dict)
    with pytest.raises(ValueError, match="over the limit of 1 MiB"):
        await anext(decode_lines(endless(), MIB))


async def test_fields_around_one_that_is_nested_too_deeply_are_kept():
    item = b'{"before":"\\"[{","deep":' + b'{"}":[' * 20_000 + b"]}" * 20_000 + b',"after":{"a":[1]}}'
    listed = await decode_list(in_chunks(b'{"items":[%s,{"next":1}]}' % item, 999), MIB, dict)
    assert listed["items"] == [await decode_object(item), {"next": 1}]
    assert (listed["items"][0]["before"], listed["items"][0]["after"]) == ('"[{', {"a": [1]})
