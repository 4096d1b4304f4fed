from hypothesis import given
from hypothesis import strategies as st

from runtab.checkpoints.prefix_hasher import CHUNK_BYTES, PrefixHasher

BLOCKS = st.sampled_from([b"a", b"b", b"a" * CHUNK_BYTES, b"b" * CHUNK_BYTES, b"a" * (CHUNK_BYTES - 1)])


@given(st.lists(st.lists(BLOCKS, max_size=4).map(b"".join), max_size=8))
def test_digest_depends_only_on_the_body_and_differs_between_bodies(bodies):
    hasher = PrefixHasher()
    digests = [hasher.hash_body(body) for body in bodies]
    assert digests == [PrefixHasher().hash_body(body) for body in bodies]
    assert len(set(digests)) == len(set(bodies))
