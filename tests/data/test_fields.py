"""`fields`: the cells of some columns are the reply. And the labels of a dataset of classes."""

import json
import pickle
from datetime import datetime
from decimal import Decimal

import datasets
import openpyxl
import pandas
import pytest

from polyvlm import InputError, read_dataset
from polyvlm.data.dataset import Examples
from polyvlm.data.fields import completed_values
from polyvlm.processors.core.task import Task

from .common import replies, texts, write, write_images


@pytest.fixture(autouse=True)
def _images(_in_a_folder):
    write_images("0.png")


def test_the_reply_has_each_cell_as_it_is_typed():
    write('file,total,note,shop\n0.png,8.20,x,"Café ""A""\n<image>"\n0.png,007,y,  \n')
    assert list(map(texts, read_dataset("t.csv", fields=["shop", "total"]))) == [
        ["Extract these fields as JSON: shop, total.", '{"shop": "Café \\"A\\"\\n<image>", "total": "8.20"}'],
        ["Extract these fields as JSON: shop, total.", '{"shop": null, "total": "007"}'],
    ]


@pytest.mark.parametrize("header", ["Total Payé", " TOTAL  PAYÉ ", "total_paye\u0301", '"total\npayé"'])
def test_a_column_is_found_however_its_name_is_typed(header):
    write(f"Receipts of May\n\nfile,{header}\n0.png,1\n")
    assert replies("t.csv", fields=[" total paye\u0301"]) == ['{"total payé": "1"}']


@pytest.mark.parametrize("name", ["answer", "label", "text", "file", "question", "system", "options", "messages", "_a"])
def test_a_field_has_no_other_role(name):
    write(f"image,{name},output\n0.png,x,y\n")
    for purpose, reply in (("eval", [json.dumps({name: "x"})]), ("predict", [])):
        [example] = Examples("t.csv", purpose=purpose, task=Task(fields=[name]))
        assert texts(example) == [f"Extract these fields as JSON: {name}.", *reply]


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        ("file,shop\n0.png,a", {"fields": ["shop", "totl"]}, r"no column for the field `totl`. Its columns are \["),
        ("file,answer\n0.png,a", {"fields": ["shop"]}, "no column for the field `shop`"),
        ("file,shop,Shop\n0.png,a,b", {"fields": ["shop"]}, "two columns are called `shop`"),
        ("file,a b,a_b\n0.png,a,b", {"fields": ["a b"]}, "could hold the field `a b`"),
        ("file,shop\n0.png,a", {"fields": ["shop", "Shop"]}, "names `shop` twice"),
        ("file,shop\n0.png,a", {"fields": ["shop", " "]}, "none of them empty"),
        ("file,shop\n0.png,a", {"fields": "shop"}, "Give a list"),
        ("file,shop\n0.png,a", {"fields": ["shop"], "columns": "prompt=shop"}, "is a field, and `--columns`"),
        ("file,a,b\n0.png,1,\n0.png,,\n0.png,,", {"fields": ["a", "b"]}, "2 of 3 examples are bad:\nt.csv, row 3: all"),
        ("file,a\n0.png,", {"fields": ["a"]}, "all its fields are empty"),
    ],
)
def test_what_is_refused(table, options, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(write(table), **options)


def test_a_few_rows_without_any_field_are_learned_and_named(caplog):
    write("file,a,b\n0.png,1,\n0.png,,\n")
    assert replies("t.csv", fields=["a", "b"])[1] == '{"a": null, "b": null}'
    assert "1 row(s) have every field empty" in caplog.text
    assert "t.csv, row 3" in caplog.text


def test_predict_needs_none_of_the_columns():
    [example] = read_dataset(write("file,shop\n0.png,a"), fields=["shop", "total"], require_reply=False)
    assert texts(example) == ["Extract these fields as JSON: shop, total."]


def test_a_named_response_holds_the_json_itself():
    rows = [{"image": "0.png", "gold": '{"shop": "a"}'}]
    assert replies(rows, fields=["shop"], columns="response=gold") == ['{"shop": "a"}']


def test_values_that_are_not_text():
    write('{"image": "0.png", "a": 8.20, "b": 0, "c": false}\n{"image": "0.png", "a": ["é", 1]}\n', "t.jsonl")
    assert replies("t.jsonl", fields=["a", "b", "c"]) == [
        '{"a": "8.20", "b": "0", "c": "false"}',
        '{"a": "[\\"é\\", 1]", "b": null, "c": null}',
    ]
    frame = pandas.DataFrame({"image": "0.png", "a": pandas.to_datetime(["2024-01-31", None]), "b": Decimal("8.20")})
    assert replies(frame, fields=["a", "b"]) == ['{"a": "2024-01-31", "b": "8.20"}', '{"a": null, "b": "8.20"}']


def test_a_workbooks_cells_read_as_they_are_shown():
    day = datetime(2018, 3, 5)
    cells = [
        (8.2, "$0.00", "$8.20"),
        (day, "dd/mm/yyyy", "05/03/2018"),
        (day, "[$-409]d\\ mmm\\ yy;@", "5 Mar 18"),
        (day, 'dddd", "MMMM d', "Monday, March 5"),
        (day, "mm-dd-yy", "2018-03-05"),  # Excel shows this format as the computer is set to.
        (day, "[$-407]d mmmm yyyy", "2018-03-05"),
        (day.replace(hour=9), "dd/mm/yyyy hh:mm", "2018-03-05 09:00"),
    ]
    book = openpyxl.Workbook()
    book.active.append(["file", "a"])
    for number, (value, code, _) in enumerate(cells, 2):
        book.active.append(["0.png", value])
        book.active.cell(number, 2).number_format = code
    book.save("t.xlsx")
    examples = pickle.loads(pickle.dumps(read_dataset("t.xlsx", fields=["a"])))  # As a worker gets them.
    assert [json.loads(texts(example)[1])["a"] for example in examples] == [shown for *_, shown in cells]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"a": "x", "b": null}', {"a": "x", "b": None}),
        ('{"a": "x", "b": "y, \\"', {"a": "x"}),
        ('{"a": "x",', {"a": "x"}),
        ('{"a": "x, ', {}),
        ("Sorry", {}),
    ],
)
def test_the_complete_fields_of_a_reply(reply, expected):
    assert completed_values(reply, ["a", "b"]) == expected


def test_the_classes_of_a_dataset():
    write_images("photos/dog/1.png", "photos/cafe\u0301/1.png", "photos/dog/2.png")
    label = datasets.ClassLabel(names=["owl", "dog", "bat"])
    labelled, several = (
        datasets.Dataset.from_dict({"image": ["0.png"], "label": [value]}).cast_column("label", feature)
        for value, feature in ((1, label), ([0, 1], datasets.List(label)))
    )
    plain = write("image,label\n0.png,dog\n")
    found = [Examples(data, prompt="Which?").classes for data in (["photos", labelled], ["photos", plain], several)]
    assert found == [["café", "dog", "owl", "bat"], None, None]
