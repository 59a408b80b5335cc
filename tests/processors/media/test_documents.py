"""A PDF or a TIFF is one image for each page, and no other kind of file passes for a video."""

import base64
import copy
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from polyvlm import Chat, ChatCollator, InputError, limits, load_audio, load_image, load_video
from polyvlm.processors.media.document import load_document
from polyvlm.processors.media.kind import find_modality

from ...helpers import assert_close, pil_image, reply, user
from .files import saved

JPEG = saved(pil_image(60, 40), "JPEG")
LEFT_HALF = b"0 0 36 72 re f"


def scan(kind, count=3, **options):
    """Page `n` has the grey level `20 * n`."""
    first, *others = (Image.new("L", (24, 36), 20 * number) for number in range(1, count + 1))
    return saved(first, kind, save_all=True, append_images=others, **options)


def numbers_of(pages):
    return [round(page.getpixel((5, 5))[0] / 20) for page in pages]


def pdf(drawing=b"", page=b"/MediaBox [0 0 72 72]", catalog=b"", trailer=b"", extra=b"null"):
    """A PDF of one page. `extra` is its object number 5."""
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % catalog,
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        b"<< /Type /Page /Parent 2 0 R /Contents 4 0 R %s >>" % page,
        b"<< /Length %d >>\nstream\n%s\nendstream" % (len(drawing), drawing),
        extra,
    ]
    content, table = b"%PDF-1.7\n", b"xref\n0 6\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(content)
        content += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    return (
        content + table + b"trailer\n<< /Size 6 /Root 1 0 R %s >>\nstartxref\n%d\n%%%%EOF\n" % (trailer, len(content))
    )


def encrypted_pdf():
    keys = b"<< /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >>" % (b"ab" * 32, b"cd" * 32)
    return pdf(trailer=b"/Encrypt 5 0 R /ID [<01> <01>]", extra=keys)


def office_file():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("word/media/logo.jpg", JPEG)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
@pytest.mark.parametrize(
    ("pages", "expected"),
    [(None, [1, 2, 3]), (2, [2]), ("3, 1", [3, 1]), ("2-", [2, 3]), ("1-2,2-9", [1, 2, 3]), ([1, 3], [1, 3])],
)
def test_the_chosen_pages_are_read(kind, pages, expected):
    assert find_modality(scan(kind)) == "document"
    assert numbers_of(load_document(scan(kind), pages)) == expected


@pytest.mark.parametrize("pages", [0, "0-2", "3-1", "", "one", [], True, 1.5, "1;2", "-2", "4", "1,4-5"], ids=repr)
def test_pages_that_name_no_page_are_refused(pages):
    with pytest.raises(InputError, match="`pages`"):
        load_document(scan("PDF"), pages)


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_the_limit_counts_the_chosen_pages_before_any_is_drawn(kind):
    limits.document_pages, limits.decoded_bytes = 2, 1
    with pytest.raises(InputError, match=r"3 pages, and the limit is 2.*document_pages"):
        load_document(scan(kind))
    with pytest.raises(InputError, match="decoded_bytes"):
        load_document(scan(kind), "2-3")


def test_a_page_has_150_dpi_and_at_most_four_megapixels():
    assert load_document(pdf(page=b"/MediaBox [0 0 144 72]"))[0].size == (300, 150)
    assert load_document(pdf(page=b"/MediaBox [0 0 16384 4096]"))[0].size == (4096, 1024)


def test_a_rotated_page_is_upright():
    [plain], [turned] = (load_document(pdf(LEFT_HALF, b"/MediaBox [0 0 72 72] /Rotate %d" % to)) for to in (0, 90))
    assert (plain.getpixel((10, 140)), plain.getpixel((140, 10))) == ((0, 0, 0), (255, 255, 255))
    assert np.array_equal(turned, plain.transpose(Image.Transpose.ROTATE_270))


def test_a_filled_field_is_shown():
    def darkest(value):
        field = b"<< /Subtype /Widget /FT /Tx /T (a) /V (%s) /F 4 /Rect [2 2 70 70] /DA (/Helv 20 Tf 0 g) >>" % value
        form = b"/AcroForm << /Fields [5 0 R] /NeedAppearances true >>"
        return np.min(load_document(pdf(page=b"/MediaBox [0 0 72 72] /Annots [5 0 R]", catalog=form, extra=field))[0])

    assert (darkest(b""), darkest(b"42")) == (255, 0)


def test_a_tiffs_thumbnail_is_not_a_page():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for size, is_thumbnail in ((40, 0), (10, 1)):
            pil_image(size, size).save(writer, "TIFF", tiffinfo={254: is_thumbnail})
            writer.newFrame()
    assert [page.size for page in load_document(file)] == [load_image(file).size] == [(40, 40)]


def test_a_tiffs_pages_may_differ_in_size_mode_and_orientation():
    stored = [
        ("RGB", 40, 6, "tiff_lzw"),
        ("1", 40, 1, "group4"),
        ("P", 24, 8, "raw"),
        ("RGB", 24, 3, "raw"),
        ("L", 56, 6, "raw"),
    ]
    expected = []
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for seed, (mode, width, orientation, compression) in enumerate(stored):
            page, options = (
                pil_image(width, 30, seed).convert(mode),
                {"tiffinfo": {274: orientation}, "compression": compression},
            )
            page.save(writer, "TIFF", **options)
            writer.newFrame()
            expected.append(load_image(saved(page, "TIFF", **options)))
    assert load_document(file) == expected
    assert [page.size for page in expected] == [(30, 40), (40, 30), (30, 24), (24, 30), (30, 56)]


def test_a_fax_has_square_pixels():
    assert load_document(scan("TIFF", 2, dpi=(200, 100)))[1].size == (24, 72)


def test_threads_can_read_at_once():
    content = scan("PDF", 9)
    with ThreadPoolExecutor(8) as pool:
        read = list(pool.map(lambda page: load_document(content, page), [*range(1, 10)] * 5))
    assert [numbers_of(pages)[0] for pages in read] == [*range(1, 10)] * 5


@pytest.mark.filterwarnings("ignore:.*(EXIF|[Tt]runcated)")
@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_a_truncated_document_never_loses_pages(kind):
    content = scan(kind)
    for length in range(16, len(content) - 20, 23):
        with pytest.raises(InputError, match=r"truncated|damaged|complete"):
            load_document(content[:length])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encrypted_pdf(), "the PDF is encrypted"),
        (b"%PDF-1.4\n" + JPEG + b"\n%%EOF", "the PDF is damaged"),
        (pdf(catalog=b"/AcroForm << /XFA [] >> /NeedsRendering true"), "dynamic XFA form"),
        (b"\0\1" * 50, "not a PDF, a TIFF or another image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_document_that_cannot_be_read_is_refused_as_what_it_is(content, cause):
    with pytest.raises(InputError, match=cause):
        load_document(content)


@pytest.mark.parametrize("read", [find_modality, load_document, load_image, load_video, load_audio])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Dear customer,\r\n" * 500, "a text file"),
        ("BMW;Größe\n1;2\n".encode("cp1252") * 9, "a text file"),
        ("日本語のメモ\n".encode("utf-16") * 9, "a text file"),
        (b"\x1b[31mFailed\x1b[0m\n" * 500, "a text file"),
        (b"1\n00:00:01,000 --> 00:00:02,000\nHello\n\n", "a text file"),
        (office_file(), "an office file"),
        (b"\0\1logo" * 9 + JPEG * 3, "damaged|known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_not_read_as_media(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.mark.parametrize("load", [load_image, load_video, load_audio])
@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_a_document_is_not_read_as_other_media(load, kind):
    with pytest.raises(InputError, match=f"{kind}.*as a document"):
        load(scan(kind))


def test_an_opened_tiff_in_a_message_loses_no_page(onevision):
    with pytest.raises(InputError, match="TIFF of 3 pages"):
        onevision.inputs([user({"type": "image", "image": Image.open(io.BytesIO(scan("TIFF")))})])
    for kind in ("TIFF", "PNG"):  # Trainers copy and pickle their examples.
        copied = copy.deepcopy(Image.open(io.BytesIO(scan(kind))))
        assert onevision.inputs([user({"type": "image", "image": copied})])["batch_num_images"].tolist() == [1]


def test_every_way_to_attach_a_document_gives_its_pages(tiny, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(scan("PDF", 2))
    pages = [{"type": "image", "image": page} for page in load_document(path)]
    file = {
        "filename": "a.pdf",
        "file_data": f"data:application/pdf;base64,{base64.b64encode(path.read_bytes()).decode()}",
    }
    for message, expected in [
        (user({"type": "document", "path": path}, "Total?"), pages),
        (user({"type": "document", "path": path, "pages": "2"}, "Total?"), pages[1:]),
        (user({"type": "file", "file": file}, "Total?"), pages),
        (user("Total?") | {"documents": [path]}, pages),
    ]:
        assert_close(dict(tiny.inputs([message])), dict(tiny.inputs([user(*expected, "Total?")])), 0)


def test_a_document_is_fetched_once_and_trains(onevision, tmp_path, server):
    (tmp_path / "a.tif").write_bytes(scan("TIFF", 2))
    chat = Chat(onevision.model, onevision.processor)
    chat.send([{"type": "document", "url": f"{server.url}/a.tif"}, "Total?"], max_new_tokens=1)
    chat.send("Sure?", max_new_tokens=1)
    assert server.requests == ["/a.tif"]
    example = {"messages": [user({"type": "document", "path": str(tmp_path / "a.tif")}, "Total?"), reply("5")]}
    assert ChatCollator(onevision.processor)([example])["batch_num_images"].tolist() == [2]
