"""The receipts of the demo and the tutorial. They are drawn from a fixed seed, so nothing is downloaded."""

import csv
from datetime import date, timedelta
from pathlib import Path
from random import Random

from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFilter, ImageFont

FIELDS = ("shop", "date", "invoice", "total")
TRAIN, VALIDATION, NEW = "train.csv", "validation.csv", "new.csv"

_SCANS = "scans"
_SIDE = 512  # SmolVLM's own tile, so that a scan is neither shrunk nor split.
_FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSansMono-Bold", "DejaVuSerif")
_NAME_STARTS = ("Ash", "Bram", "Cold", "Dun", "Elm", "Fern", "Glen", "Hart", "King", "Lin", "Marl", "Nor", "Oak")
_NAME_ENDS = ("bury", "by", "combe", "dale", "field", "ford", "gate", "ham", "ley", "mere", "ton", "wick", "wood")
_TRADES = ("Bakery", "Cafe", "Deli", "Diner", "Foods", "Grocer", "Kitchen", "Market", "Pantry", "Stores")
_GOODS = ("Apples", "Bread", "Butter", "Cake", "Cheese", "Coffee", "Eggs", "Juice", "Pasta", "Rice", "Salad", "Soup")
_DATE_FORMATS = ("%d/%m/%Y", "%Y-%m-%d", "%d.%m.%y", "%d %b %Y")

Line = tuple[str, str]  # Its text on the left and on the right.


def scan_names(count: int) -> list[str]:
    return [f"{_SCANS}/{index:03}.png" for index in range(count)]


def draw_receipts(folder: Path, count: int) -> None:
    """Write `count` scans and three tables of them.

    Half are for training and a third for validation. The rest are new, so their table has no answers. No shop occurs
    twice, so a model has to read each name.
    """
    random, rows = Random(0), []
    shops = [f"{start}{end} {trade}" for start in _NAME_STARTS for end in _NAME_ENDS for trade in _TRADES]
    (folder / _SCANS).mkdir(parents=True, exist_ok=True)
    for scan, shop in zip(scan_names(count), random.sample(shops, count), strict=True):
        answers, lines = _receipt(shop, random)
        rows.append({"file": scan, **answers})
        _scan(answers["shop"], lines, random).save(folder / scan)
    half, five_sixths = count // 2, count * 5 // 6
    for name, part in {TRAIN: rows[:half], VALIDATION: rows[half:five_sixths], NEW: rows[five_sixths:]}.items():
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, ["file", *(() if name == NEW else FIELDS)], extrasaction="ignore")
            table.writeheader()
            table.writerows(part)


def _receipt(shop: str, random: Random) -> tuple[dict[str, str], list[Line]]:
    """The answers, and the lines below the shop's name. Each answer is printed just as the table has it."""
    day = (date(2024, 1, 1) + timedelta(random.randrange(1000))).strftime(random.choice(_DATE_FORMATS))
    number = f"{random.choice(('', 'A', 'R-'))}{random.randrange(1000, 100_000)}" if random.random() < 0.7 else ""
    heading = [(day, f"{random.randrange(7, 22)}:{random.randrange(60):02}"), (f"Till {random.randrange(1, 9)}", "")]
    if number:
        heading.append((f"{random.choice(('Invoice', 'Invoice no.', 'No.'))} {number}", ""))
    random.shuffle(heading)

    cents = {name: random.randrange(80, 2500) for name in random.sample(_GOODS, random.randint(1, 3))}
    total = sum(cents.values())
    if random.random() < 0.5:
        cents |= {"Subtotal": total, "Tax": total // 12}
        total += cents["Tax"]
    cents[random.choice(("TOTAL", "Total", "To pay", "Amount due"))] = total
    if random.random() < 0.6:
        cents |= {"Cash": (cash := total - total % 1000 + 1000), "Change": cash - total}
    lines = [*heading, *((name, f"{amount / 100:.2f}") for name, amount in cents.items())]
    values = (random.choice((shop, shop.upper())), day, number, f"{total / 100:.2f}")
    return dict(zip(FIELDS, values, strict=True)), lines


def _scan(shop: str, lines: list[Line], random: Random) -> Image.Image:
    """The font, its size, the ink, the margins, the tilt and the focus vary."""
    file, size = Path(get_data_path(), "fonts", "ttf", f"{random.choice(_FONTS)}.ttf"), random.randint(23, 29)
    font, ink, paper = ImageFont.truetype(file, size), random.randrange(90), random.randrange(225, 256)
    left, right, top = random.randint(30, 90), _SIDE - random.randint(30, 90), random.randint(20, 45)
    image = Image.new("L", (_SIDE, _SIDE), paper)
    draw = ImageDraw.Draw(image)
    draw.text((_SIDE / 2, top), shop, ink, font.font_variant(size=size + 3), anchor="ma")
    draw.line((left, top + 48, right, top + 48), ink)
    for place, (name, value) in enumerate(lines):
        y = top + 60 + place * (size + 6)
        draw.text((left, y), name, ink, font)
        draw.text((right, y), value, ink, font, anchor="ra")
    tilted = image.rotate(random.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor=paper)
    return tilted.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.3)))
