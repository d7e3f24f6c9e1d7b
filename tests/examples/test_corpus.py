import pytest
from corpus import load_sentences

SENTENCES = [f"The naïve café serves table {n} today." for n in range(12)]
TEXT = "\n".join(SENTENCES) + "\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_is_read_however_it_was_saved(tmp_path, encoding, mark, newline):
    path = tmp_path / "text.txt"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert load_sentences(path, None if encoding == "utf-8" else encoding) == SENTENCES


def test_lines_are_sentences_where_there_is_no_punctuation(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT.replace(".", ""), encoding="utf-8")
    assert load_sentences(path) == [sentence[:-1] for sentence in SENTENCES]


def test_unusable_files_are_explained(tmp_path):
    path = tmp_path / "text.txt"
    for data, message in [
        (None, "No such file"),
        (b"", "0 distinct sentences"),
        ("a b c.".encode("utf-16-le"), "NUL bytes.*--encoding utf-16"),
        (TEXT.encode("utf-16"), "can't decode.*--encoding utf-16"),
        (TEXT.encode("cp1252"), "can't decode.*--encoding cp1252"),
    ]:
        if data is not None:
            path.write_bytes(data)
        with pytest.raises(SystemExit, match=message):
            load_sentences(path)
    assert load_sentences(path, "cp1252") == SENTENCES
