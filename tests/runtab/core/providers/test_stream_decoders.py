import json

from hypothesis import given
from hypothesis import strategies as st

from runtab.core.providers.stream_decoders import ServerSentEventDecoder


@given(texts=st.lists(st.text(), max_size=5), newline=st.sampled_from(["\n", "\r\n", "\r"]), size=st.integers(1, 40))
def test_server_sent_frames_do_not_depend_on_chunk_size(texts, newline, size):
    body = "".join(f"data: {json.dumps({'text': text})}{newline * 2}" for text in texts).encode()
    decoder = ServerSentEventDecoder()
    frames = []
    for start in range(0, len(body), size):
        frames += decoder.split_frames(body[start : start + size])
    assert b"".join(frames) == body
    assert [decoder.decode_event(frame)["text"] for frame in frames] == texts
