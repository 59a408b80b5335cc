"""`predict --out` with a table, and `--review-below`. Most tests script the replies, since a tiny model's are noise."""

import csv
import json
from datetime import date, datetime
from pathlib import Path
from unittest import mock

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import polyvlm
from polyvlm.cli.main import main
from polyvlm.inference import run
from polyvlm.inference.predict import Prediction

from ..helpers import read_lines

pytestmark = pytest.mark.usefixtures("table")

FORMATS = [".csv", ".xlsx", ".parquet"]
FIELDS = ("--fields", "shop,total")


def reply(shop, total, confidence):
    fields = dict(zip(("shop", "total"), confidence, strict=True))
    text = json.dumps({"shop": shop, "total": total}, ensure_ascii=False)
    return Prediction(text, finish_reason="stop", confidence=confidence[0] * confidence[1], field_confidence=fields)


REPLIES = [
    reply("Café", "8.20", (1.0, 0.75)),
    reply(None, "007", (0.5, 1.0)),
    Prediction(error="no such file"),
    Prediction('{"shop": "A, \\"B\\"", "total": "11', finish_reason="length", confidence=0.875),
    Prediction('{"shop": "C", "total": "-5"}', finish_reason="stop"),
]


@pytest.fixture
def predict(minicpm, monkeypatch):
    """Runs the command with `predict.replies` as the model's. `predict.asked` has the indices that it was asked."""

    def answer(_, examples, indices):
        for index in indices:
            if isinstance(prediction := command.replies[index], BaseException):
                raise prediction
            command.asked.append(index)
            yield index, prediction

    def command(out, *options, data="t.csv"):
        command.asked = []
        return main(["predict", str(minicpm.folder), data, "--out", out, *options])

    command.replies = [Prediction(f"r{index}", finish_reason="stop", confidence=0.5) for index in range(20)]
    monkeypatch.setattr("polyvlm.cli.tasks.load_processor", lambda *_: minicpm.processor)
    monkeypatch.setattr(run, "load_model", lambda *_, **__: minicpm.model)
    monkeypatch.setattr(run, "predict_together", answer)
    return command


def rows_of(name):
    if name.endswith(".csv"):
        with open(name, encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))
    if name.endswith(".xlsx"):
        return list(map(list, openpyxl.load_workbook(name).active.values))
    table = parquet.read_table(name)
    return [table.column_names, *(list(row.values()) for row in table.to_pylist())]


def columns_of(name):
    return {column[0]: list(column[1:]) for column in zip(*rows_of(name), strict=True)}


def write_csv(rows):
    with open("t.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def test_a_table_has_what_predict_gives_in_python(minicpm):
    options = ["--out", "p.parquet", "--fields", "Answer", "--max-new-tokens", "3", "--no-compile"]
    assert main(["predict", str(minicpm.folder), "t.csv", *options]) == 0
    expected = list(polyvlm.predict(minicpm.model, minicpm.processor, "t.csv", fields=["Answer"], max_new_tokens=3))
    found = columns_of("p.parquet")
    assert found["confidence_Answer"] == [None] * 5
    assert found["error"] == [f"The reply was cut off by --max-new-tokens: {entry.text}" for entry in expected]
    assert all('{"Answer": '.startswith(entry.text[:11]) for entry in expected)


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_columns_of_fields(predict, suffix):
    predict.replies = REPLIES
    assert predict(out := f"p{suffix}", *FIELDS, "--review-below", "0.75") == 1
    expected = {
        "predicted_shop": ["Café", None, None, 'A, "B"', "C"],
        "predicted_total": ["8.20", "007", None, None, "-5"],
        "confidence": [0.75, 0.5, None, 0.875, None],
        "confidence_shop": [1.0, 0.5, None, None, None],
        "confidence_total": [0.75, 1.0, None, None, None],
        "error": [None, None, "no such file", f"The reply was cut off by --max-new-tokens: {REPLIES[3].text}", None],
        "needs_review": [False, True, True, True, True],
    }
    if suffix == ".csv":
        assert Path(out).read_bytes().startswith(b"\xef\xbb\xbfimage,")
        expected = {name: ["" if cell is None else str(cell) for cell in cells] for name, cells in expected.items()}
        expected["needs_review"] = ["FALSE", *["TRUE"] * 4]
    assert list(columns_of(out).items()) == list((columns_of("t.csv") | expected).items())


def test_a_text_that_was_cut_off_has_an_error_and_is_not_learned(predict):
    write_csv([["image", "question"], ["0.png", "What?"], ["1.png", "What?"]])
    predict.replies[1] = Prediction("The total is", finish_reason="length", confidence=0.5)
    predict("p.csv")
    found = columns_of("p.csv")
    assert found["prediction"] == ["r0", "The total is"]
    assert found["error"] == ["", "The reply was cut off by --max-new-tokens: The total is"]
    with pytest.raises(polyvlm.InputError, match=r"row 3.*no whole prediction"):
        list(polyvlm.read_dataset("p.csv"))


def test_a_workbook_marks_the_cells_to_check(predict):
    predict.replies = REPLIES
    predict("out/p.xlsx", *FIELDS, "--review-below", "0.75")
    sheet = openpyxl.load_workbook("out/p.xlsx").active
    marked = {cell.coordinate for row in sheet.iter_rows(min_row=2) for cell in row if cell.fill.fill_type}
    assert marked == {"D3", "J3", *(f"{column}{number}" for column in "DEJ" for number in (4, 5, 6))}
    assert (sheet.freeze_panes, sheet.auto_filter.ref, sheet["A3"].hyperlink.target) == ("B2", "A1:J6", "../1.png")
    assert sheet.column_dimensions["A"].width < sheet.column_dimensions["D"].width < sheet.column_dimensions["I"].width
    assert sheet["D3"].number_format == "@"


def test_json_lines_follow_the_threshold_without_predicting_again(predict):
    predict.replies = [REPLIES[0], REPLIES[1], REPLIES[3], REPLIES[4], REPLIES[0]]
    for threshold, expected in (("0.75", [0, 1, 1, 1, 0]), ("0", [0, 0, 1, 1, 0]), (None, [None] * 5)):
        assert predict("p.jsonl", *FIELDS, *(["--review-below", threshold] if threshold else [])) == 0
        assert [line.get("needs_review") for line in read_lines("p.jsonl")] == expected
    assert predict.asked == []


def test_a_schema_gives_the_whole_reply_and_its_properties(predict):
    Path("s.json").write_text('{"properties": {"total": {"type": "number"}, "items": {"type": "array"}}}')
    predict.replies = [Prediction(text := '{"total": 8.20, "items": [1, "é"], "x": 1}', finish_reason="stop")] * 5
    assert predict("p.csv", "--schema", "s.json") == 0
    assert rows_of("p.csv")[1][3:6] == [text, "8.20", '[1, "é"]']


def test_formulas_stay_text_and_come_back_as_they_were(predict):
    formulas, plain = ["=1+1", "+1", "-A1", "@SUM(1)", "\tx", "-1+1", "\n=1"], ["-5", "-$1,234.50", "-", "007", "#N/A"]
    write_csv([["question", "=note"], *(["Why?", text] for text in formulas + plain)])
    predict.replies = [Prediction(text, finish_reason="stop") for text in formulas + plain]
    assert predict("p.csv") == predict("p.xlsx") == predict("again.parquet", data="p.csv") == 0
    quoted = [*(f"'{text}" for text in formulas), *plain]
    assert columns_of("p.csv")["'=note"] == columns_of("p.csv")["prediction"] == quoted
    assert columns_of("p.xlsx")["=note"] == columns_of("again.parquet")["=note"] == formulas + plain
    sheet = openpyxl.load_workbook("p.xlsx").active
    assert {cell.data_type for column in sheet["A:C"] for cell in column} == {"s"}


def test_text_that_a_workbook_cannot_hold(predict, capsys):
    notes = ["a\x00\x1b\uffffb", "tile_x1024_y.txt", "\ud83d", "😀" * 20_000]
    Path("t.jsonl").write_text("".join(json.dumps({"question": "Why?", "note": note}) + "\n" for note in notes))
    assert [predict(f"p{suffix}", data="t.jsonl") for suffix in FORMATS] == [0, 0, 0]
    assert columns_of("p.csv")["note"] == columns_of("p.parquet")["note"] == [*notes[:2], "\\ud83d", notes[3]]
    first, *_, last = columns_of("p.xlsx")["note"]
    assert (first, last) == ("a_x0000__x001B__xFFFF_b", "😀" * 16_370 + " [cut: too long for a cell]")
    assert "1 cell(s) are too long" in capsys.readouterr().out
    assert predict("again.csv", data="p.xlsx") == 0
    assert columns_of("again.csv")["note"][1] == notes[1]


def test_the_cells_of_a_workbook_keep_their_types_and_formats(predict):
    book = openpyxl.Workbook()
    book.active.append(["question", "price", "day", "share", "code", "lookup", "paid"])
    book.active.append(row := ["Why?", 12.5, datetime(2024, 1, 31), 0.5, "007", "#N/A", True])
    formats = {"B2": "$0.00", "C2": "dd/mm/yyyy", "D2": "# ?/?"}
    for place, code in formats.items():
        book.active[place].number_format = code
    book.save("t.xlsx")
    assert predict("p.xlsx", data="t.xlsx") == predict("p.csv", data="t.xlsx") == 0
    sheet = openpyxl.load_workbook("p.xlsx").active
    assert (rows_of("p.xlsx")[1][:7], {place: sheet[place].number_format for place in formats}) == (row, formats)
    assert rows_of("p.csv")[1][:7] == ["Why?", "$12.50", "2024-01-31", "0.5", "007", "#N/A", "TRUE"]


def test_values_that_are_not_text(predict, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    monkeypatch.setattr("polyvlm.inference.table_formats._BATCH_ROWS", 1)
    image = {"bytes": Path("0.png").read_bytes(), "path": "0.png"}
    cells = {"image": [image] * 2, "id": [None, 2**60], "day": [date(2024, 1, 31), None], "tags": [[], ["é"]]}
    parquet.write_table(pyarrow.table(cells), "t.parquet")
    assert [predict(f"p{suffix}", "--prompt", "Why?", data="t.parquet") for suffix in FORMATS] == [0, 0, 0]
    assert {name: columns_of("p.parquet")[name] for name in cells} == cells
    shown = json.dumps({"bytes": f"<{len(image['bytes']):,} bytes>", "path": "0.png"})
    assert rows_of("p.xlsx")[2][:4] == [shown, str(2**60), None, '["é"]']

    Path("t.jsonl").write_text('{"question": "A?", "n": 1.50, "o": {}}\n{broken\n{"question": "B?", "n": "x"}\n')
    predict.replies[1] = Prediction(error="not JSON")
    assert predict("mixed.parquet", data="t.jsonl") == 1
    assert [row[:3] for row in rows_of("mixed.parquet")[1:]] == [["A?", "1.50", "{}"], [None] * 3, ["B?", "x", None]]


def test_columns_with_the_names_of_ours_lose_nothing(predict, capsys):
    write_csv([["question", "Prediction", "input_prediction", "needs_review"], ["Why?", "a", "b", "c"]])
    assert predict("p.csv") == 0
    renamed = ["input_input_Prediction", "input_prediction", "input_needs_review"]
    assert rows_of("p.csv") == [
        ["question", *renamed, "prediction", "confidence", "error"],
        ["Why?", "a", "b", "c", "r0", "0.5", ""],
    ]
    assert "`needs_review` is called `input_needs_review`" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_table_resumes(predict, suffix):
    out, third, predict.replies[2] = f"p{suffix}", predict.replies[2], KeyboardInterrupt()
    assert (predict(out), Path(out).exists()) == (130, False)
    predict.replies[2] = Prediction(error="bad")
    assert (predict(out), predict.asked) == (1, [2, 3, 4])
    predict.replies[2] = third
    Path("t.csv").write_text(Path("t.csv").read_text() + "0.png,New?,\n")
    assert (predict(out), predict.asked) == (0, [5, 2])
    assert (predict(out, "--review-below", "0.9"), predict.asked) == (0, [])
    assert columns_of(out)["prediction"] == [f"r{index}" for index in range(6)]
    assert "needs_review" in columns_of(out)


def test_a_kill_while_the_table_is_replaced_resumes(predict):
    assert predict("p.csv") == 0
    replace = Path.replace

    def until_the_table(draft, target):
        if target.name == "p.csv":
            raise KeyboardInterrupt
        return replace(draft, target)

    with mock.patch.object(Path, "replace", until_the_table):
        assert predict("p.csv", "--review-below", "0.9") == 130
    assert (predict("p.csv", "--review-below", "0.1"), columns_of("p.csv")["needs_review"]) == (0, ["FALSE"] * 5)


def test_only_an_unchanged_table_of_ours_is_replaced(predict, capsys):
    Path("mine.csv").write_text("a,b\n")
    assert predict("p.csv") == 0
    Path("p.csv").write_bytes(Path("p.csv").read_bytes().replace(b"r3", b"corrected"))
    for out, cause in (("t.csv", "is an input"), ("mine.csv", "did not write it"), ("p.csv", "has changed since")):
        before = Path(out).read_bytes()
        assert (predict(out), predict(out, "--overwrite"), Path(out).read_bytes()) == (1, 1, before)
        assert capsys.readouterr().err.count(cause) == 2
    Path("p.csv").rename("checked.csv")
    assert (predict("p.csv"), predict.asked, columns_of("p.csv")["prediction"][3]) == (0, [], "r3")


def test_other_settings_need_overwrite_unless_the_table_is_gone(predict, capsys):
    assert predict("p.csv") == 0
    assert predict("p.csv", "--system", "A") == 1
    assert "p.csv is for another model, other settings" in capsys.readouterr().err
    assert (predict("p.csv", "--system", "A", "--overwrite"), len(predict.asked)) == (0, 5)
    Path("p.csv").unlink()
    assert (predict("p.csv", "--system", "B"), len(predict.asked)) == (0, 5)


@pytest.mark.parametrize("name", ["test.csv", "metadata.xlsx"])
def test_a_table_in_a_folder_of_media_is_not_taken_for_its_data(predict, name):
    Path("t.csv").unlink()
    for asked in (5, 0):
        assert (predict(name, "--fields", "file", data="."), len(predict.asked)) == (0, asked)
    assert columns_of(name)["file"] == [str(Path(f"{index}.png").resolve()) for index in range(5)]
