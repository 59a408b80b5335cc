"""A cell of a workbook is the text that Excel shows."""

import pickle
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest
from openpyxl.drawing.image import Image

from polyvlm import InputError, limits, read_dataset
from polyvlm.data.dataset import Examples

from .common import replies, texts, write_images

HEADER = ["question", "answer"]
SHOWN = [
    ("007", "General", "007"),
    ("007", "0.00", "007"),
    (7, "000", "007"),
    (7, "@", "7"),
    (12.0, "General", "12"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00001, "General", "0.00001"),
    (4006381333931, "General", "4006381333931"),
    (12.5, "0.00", "12.50"),
    (2.675, "0.00", "2.68"),
    (2.5, "0", "3"),
    (-0.001, "0.00", "0.00"),
    (0.5, "#.0#", ".5"),
    (0, "#,##0", "0"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
    (-5, "0.00;@", "-5.00"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (12.5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$12.50"),
    (0, '0.0;-0.0;"none"', "none"),
    (0.256, "0.0%", "25.6%"),
    (3, '0 "kg; net"', "3 kg; net"),
    (3, '0.0 "m/s"', "3.0 m/s"),
    (1500000, '0.0,,"M"', "1.5M"),
    (12345, "0.00E+00", "1.23E+04"),
    (1234567, "000-00-000", "012-34-567"),
    (True, "General", "TRUE"),
    (date(2024, 1, 31), "dd/mm/yyyy", "2024-01-31"),
    (datetime(2024, 1, 31), "yyyy-mm-dd h:mm:ss", "2024-01-31"),
    (datetime(2024, 1, 31, 14, 5), "d-mmm-yy", "2024-01-31"),
    (datetime(2024, 1, 31, 14, 5), "m/d/yy h:mm", "2024-01-31 14:05"),
    (time(9, 5, 7), "h:mm:ss", "09:05:07"),
    (timedelta(hours=26, minutes=3), "[h]:mm", "26:03"),
]


def save(*rows, edit=None, **other_sheets):
    book = openpyxl.Workbook()
    for sheet, content in [
        (book.active, rows),
        *((book.create_sheet(name), rows) for name, rows in other_sheets.items()),
    ]:
        for row in content:
            sheet.append(row)
    if edit:
        edit(book.active)
    book.save("t.xlsx")
    return "t.xlsx"


def test_a_cell_is_what_the_user_sees():
    def set_formats(sheet):
        for number, (_, code, _) in enumerate(SHOWN, 2):
            sheet.cell(number, 2).number_format = code

    path = save(HEADER, *(["What?", value] for value, _, _ in SHOWN), edit=set_formats)
    assert replies(path) == [text for _, _, text in SHOWN]


@pytest.mark.parametrize(
    ("value", "code", "cause"),
    [
        ("#DIV/0!", "General", "the error #DIV/0!"),
        ("=1+1", "General", "without a saved result"),
        (0.5, "# ?/?", "format"),
    ],
)
def test_a_cell_that_cannot_be_read_is_bad_only_where_it_is_used(value, code, cause):
    path = save(
        [*HEADER, "sum"], ["Hi", "Hello", value], edit=lambda sheet: setattr(sheet["C2"], "number_format", code)
    )
    assert replies(path) == ["Hello"]
    with pytest.raises(InputError, match=f"sheet Sheet, row 2: its `sum` is .*{cause}"):
        pickle.loads(pickle.dumps(Examples(path, columns="response=sum")))[0]


def test_a_title_margins_notes_and_merged_rows():
    rows = [
        ["Report"],
        [],
        [None, *HEADER],
        [None, "Hi", "a", None, "A note"],
        [None, None, "b"],
        [],
        [None, "So?", "c"],
    ]
    examples = read_dataset(save(*rows, edit=lambda sheet: sheet.merge_cells("B4:B6")))
    assert list(map(texts, examples)) == [["Hi", "a"], ["Hi", "b"], ["So?", "c"]]


def test_a_picture_in_the_column_of_images_is_not_dropped():
    write_images("a.png")
    path = save([*HEADER, "image"], ["Hi", "a"], edit=lambda sheet: sheet.add_image(Image("a.png"), "C2"))
    with pytest.raises(InputError, match="row 2: its `image` is a picture inside the workbook"):
        read_dataset(path)


def test_the_sheet_is_the_only_table_or_is_named():
    assert replies(save(["Read me first"], Train=[HEADER, ["Hi", "a"]], Empty=[])) == ["a"]
    path = save(["Read me first"], Train=[HEADER, ["Hi", "a"]], Test=[HEADER, ["Hi", "b"]])
    assert replies(path, sheet="test") == replies(f"{path}:Test") == ["b"]
    assert Examples(path, sheet="Train").file["sha256"] != Examples(path, sheet="Test").file["sha256"]
    for sheet in (None, "Other"):
        with pytest.raises(InputError, match=r"`--sheet` with one of .*'Train', 'Test'"):
            read_dataset(path, sheet=sheet)


def test_a_damaged_or_oversized_workbook_is_refused(monkeypatch):
    content = Path(save(HEADER, ["Hi", "a"])).read_bytes()
    for name, damaged in (("cut.xlsx", content[:-100]), ("old.xls", b"\xd0\xcf\x11\xe0" * 200)):
        Path(name).write_bytes(damaged)
        with pytest.raises(InputError, match="cannot be read as a workbook"):
            read_dataset(name)
    monkeypatch.setenv(type(limits).__dict__["file_bytes"].variable, str(len(content)))
    with pytest.raises(InputError, match=r"unpacks to .* bytes"):
        read_dataset("t.xlsx")
