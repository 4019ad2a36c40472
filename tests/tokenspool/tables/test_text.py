import pytest

from tests.sheets import Opened
from tokenspool.errors import StartError

ASCII = [f"Where is my parcel number {number}?" for number in range(8000)]
SAVED_AS = {
    "cp1250": ["Gdzie jest moja przesyłka?", "Proszę o fakturę.", "Drukarka znów się zacięła."],
    "cp1251": ["Принтер не работает.", "Пришлите счёт."],
    "cp1252": ["Größe: 5 m², ±2 °C", "Das Gerät läuft nicht – für 5 € zurück?"],
    "cp1253": ["Πού είναι το δέμα μου;"],
    "cp1254": ["Yazıcı yine çalışmıyor.", "Lütfen faturayı bugün gönderin."],
    "cp932": ["注文をキャンセルしたいです。", "パスワードを忘れました。"],
    "cp949": ["제 소포는 어디에 있나요?"],
    "cp950": ["我的包裹在哪裡", "請再寄一次發票"],
    "gbk": ["我的打印机坏了", "请再发一次发票", "女"],
    "mac-roman": ["Der Drucker läuft nicht.", "Bitte überprüfen Sie die Rechnung für März."],
    "utf-8": ["é", "a\x1b[31m 🦊", '<meta charset="gbk"> 你好'],
    "utf-16": ["上で不要です。", "café"],
    "utf-16-le": ["café", "上で不要です。"],
    "utf-16-be": ["plain"],
    "utf-32": ["🦊"],
}


@pytest.mark.parametrize("encoding", SAVED_AS)
@pytest.mark.parametrize(("before", "end"), [([], "\r\n"), (ASCII, "\r")], ids=["short", "late"])
def test_a_file_is_read_in_the_encoding_that_it_was_saved_in(encoding, before, end):
    lines = [*before, *SAVED_AS[encoding]]
    opened = Opened("in.txt", end.join(lines).encode(encoding))
    assert opened.prompts == lines
    assert ("is read as" in opened.said) != encoding.startswith("utf")


@pytest.mark.parametrize(
    "line", ["café", "€5 €6 €70", "It is “fine”…", "No break\xa0here", "Costs £5"]
)
def test_a_few_signs_of_windows_1252_are_read_and_shown(line):
    opened = Opened("in.txt", line.encode("cp1252"))
    word = next(word for word in line.split(" ") if not word.isascii())
    assert (opened.prompts, f"as in {word!r}" in opened.said) == ([line], True)


@pytest.mark.parametrize("times", [1, 50])
def test_an_encoding_in_doubt_is_refused_with_both_readings(times):
    content = "A crêpe\n".encode("cp1252") * times
    readings = "'crępe' with --encoding cp1250, and 'crêpe' with --encoding cp1252"
    with pytest.raises(StartError, match=readings):
        Opened("in.txt", content)
    assert Opened("in.txt", content, encoding="cp1252").prompts == ["A crêpe"] * times


LATE = "Die Ware kam spät.\n"


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (LATE.encode() + LATE.encode("cp1252"), 2),
        ("Где мой чек?\n".encode() * 9 + b"caf\xe9\n", 10),
        ("我的打印机坏了\n".encode() * 9 + b"caf\xe9\n", 10),
        (LATE.encode() * 20_000 + LATE.encode("cp1252"), 20_001),
        (LATE.encode("cp1252") * 20_000 + LATE.encode(), 1),
    ],
    ids=["joined", "russian", "chinese", "a late stray byte", "late utf-8"],
)
def test_a_mix_of_utf_8_and_another_encoding_is_refused_with_a_line(content, line):
    with pytest.raises(StartError, match=rf"line {line}: it is not utf-8.*--encoding"):
        Opened("in.txt", content)


def test_utf_8_is_found_at_the_end_of_one_long_line():
    line = "word " * 100_000 + "café"
    assert Opened("in.txt", line).prompts == [line]
