import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from charrnn.data.tokenizer import UNKNOWN, Tokenizer
from charrnn.io import decoding

COMBINING_TEXT = st.text("ae\u0301\u0323\r\n \ufeff\u1100\u1161\u11a8🙂", max_size=30)


@given(st.lists(COMBINING_TEXT | st.text(max_size=5), max_size=8))
def test_chunked_normalization_equals_unchunked(chunks):
    text = "".join(chunks).replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    result = "".join(decoding.normalize_chunks(chunks))
    assert result == unicodedata.normalize("NFC", text) == decoding.normalize(result)


@given(st.sets(st.characters(codec="utf-8"), min_size=1, max_size=300), st.data())
def test_round_trip_restores_known_characters_and_replaces_others(alphabet, data):
    tokenizer = Tokenizer("".join(sorted(alphabet)))
    sample = data.draw(st.text(st.sampled_from(sorted(alphabet)) | st.characters(codec="utf-8")))
    ids = tokenizer.encode(sample)
    assert [token_id != UNKNOWN for token_id in ids] == [c in alphabet for c in sample]
    assert tokenizer.decode(ids) == "".join(c if c in alphabet else "\ufffd" for c in sample)
