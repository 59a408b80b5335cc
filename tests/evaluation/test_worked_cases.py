"""The definitions in docs/evaluation.md, as tables of worked cases."""

import json
import time

import pytest

from polyvlm import evaluate
from polyvlm.evaluation.choices import names_no_choice
from polyvlm.evaluation.metrics import METRICS


def score(metric, reply, reference, **options):
    return evaluate([reply], [reference], [metric], **options)[metric]


def full_width(text):
    return "".join(chr(ord(letter) + 0xFEE0) if "!" <= letter <= "~" else letter for letter in text)


SAME_ANSWERS = [
    # Case, spacing, articles and the punctuation of a sentence.
    (" The  Eiffel tower.", "eiffel Tower"),
    ("A cat", "cat"),
    ("an owl", "The owl"),
    ("a T-shirt", "T-shirt"),
    ("Yes!", "yes"),
    ("Paris...", "Paris"),
    ("¿Qué?", "qué"),
    ("Paris, France", "Paris France"),
    ("red,blue", "red, blue"),
    ("March 5, 2020", "march 5 2020"),
    ("Dr. Smith", "Dr Smith"),
    ("Total: 5", "total 5"),
    ("A.", "a"),
    ("STRASSE", "Straße"),
    ("Ko\u0308ln", "Köln"),
    ("<think>Rome?</think>\nParis", "Paris"),
    # Quotes, Markdown, and brackets around words.
    ('"Paris".', "Paris"),
    ("“Paris.”", "Paris"),
    ("'Paris'", "Paris"),
    ("**Paris**", "Paris"),
    ('**"The Paris"**', "Paris"),
    ("`C#`", "c#"),
    ("**-5**", "-5"),
    ("(B)", "B"),
    ("don\u2019t", "don't"),
    # Numbers and formulas.
    ("12.50.", "12.50"),
    ("\u22125", "-5"),
    ("\u20135", "-5"),
    ("x-2", "x - 2"),
    ("50 %", "50%"),
    ("50%.", "50%"),
    ("$ 5", "$5"),
    ("10m", "10 m"),
    ("(12.50).", "(12.50)"),
    ("A-.", "a-"),
    ("?", "?"),
    # Chinese and Japanese.
    ("北京。", "北京"),
    ("「東京」", "東京"),
    ("《红楼梦》", "红楼梦"),
    (full_width("是,北京!"), "是 北京"),
    ("猫、狗", "猫, 狗"),
    (full_width("12.5%"), "12.5%"),
]
DIFFERENT_ANSWERS = [
    ("It is Paris", "Paris"),
    ("", "A"),
    ("", "?"),
    ("!", "?"),
    ("<think>Paris", "Paris"),
    ("now here", "nowhere"),
    ("कि ताब", "किताब"),
    # Signs and decimal points.
    ("1.5", "15"),
    ("1,5", "15"),
    ("1,5", "1 5"),
    ("1.5", "1. 5"),
    (".5", "5"),
    ("7", "007"),
    ("-5", "5"),
    ("- 5", "5"),
    ("\u20135", "5"),
    ("5-", "5"),
    ("+5", "-5"),
    ("-$5", "$5"),
    ("-x", "x"),
    ("±5", "5"),
    ("~5", "5"),
    ("1, -2", "1 - 2"),
    ("0.33...", "0.33"),
    # Operators.
    ("x - 2", "x / 2"),
    ("3 / 4", "3 * 4"),
    ("3 * 4 * 5", "3 4 5"),
    ("2*x*y", "2xy"),
    ("2**3", "23"),
    ("3 : 4", "3 4"),
    ("10:30", "10 30"),
    ("x < 2", "x > 2"),
    ("x != 2", "x = 2"),
    ("a & b", "a b"),
    ("a + b", "+ b"),
    ("5!", "5"),
    ("n!", "n"),
    ("f'", "f"),
    ("x²", "x2"),
    # Brackets, units and currencies.
    ("(12.50)", "12.50"),
    ("($12.50)", "$12.50"),
    ("[0, 1)", "[0, 1]"),
    ("(a + b) * c", "a + b * c"),
    ("{1}", "1"),
    ("50%", "50"),
    ("5‰", "5%"),
    ("$5", "5"),
    ("$5", "€5"),
    ("5'", '5"'),
    ('5" x 3"', "5 x 3"),
    ("90°", "90"),
    # Names.
    ("A-", "A"),
    ("A+", "A-"),
    ("A*", "A"),
    ("AB-", "AB"),
    ("C#", "C"),
    ("C++", "C"),
    (".NET", "NET"),
    ("#1", "1"),
    ("@home", "home"),
    ("__init__", "init"),
    (":)", ":("),
    ("A, C", "C"),
    ("A C", "C"),
    ("A. cat", "cat"),
]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [*((*pair, 1) for pair in SAME_ANSWERS), *((*pair, 0) for pair in DIFFERENT_ANSWERS)],
)
def test_exact(first, second, expected):
    assert score("exact", first, second) == score("exact", second, first) == expected


OPTIONS = "A. cat\nB. dog\nC. bird"
# Each of these is tried with A, B and D in the place of "@".
ONE_LETTER = [
    # The letter alone.
    *("@", "@.", "(@)", "@)", "[@]", "[[@]]", "{@}", "<@>", "@:", "@!", '"@"', "'@'.", "“@”", '["@"]', " @ \n"),
    *("**@**", "*@*", "__@__", "`@`", "$@$", "\\(@\\)", "<b>@</b>", "- @", "### @", "```\n@\n```"),
    # The letter first.
    *(
        "@. Paris",
        "@) Paris",
        "(@) Paris",
        "@: Paris",
        "@ - Paris",
        "@ — Paris",
        "@ (Paris)",
        "@.Paris",
        "**@.** Paris",
    ),
    *("@. A cat", "@. I think so.", "@. Vitamin C", "@. Both X and Y", "@. 3.5", "@. $5", "@. None of the above"),
    "@. is not soluble",
    *("@, because it is the capital.", "@ because it purrs", "@\nIt purrs.", "@\n\nA cat purrs.", "@, not F"),
    "@. Paris\n\nExplanation: (F) London is in England, and (G) Rome is in Italy.",
    "@. Paris\n\nThe other options:\nF. London is in England.\nG. Rome is in Italy.",
    # A statement.
    *("Answer: @", "ANSWER: @", "Answer:@", "Answer - @", "Answer = @", "Answer:\n@", "Answer @", "## Answer\n\n@"),
    *("**Answer:** @", "**Answer**: **@**", "Answer: (@) Paris", "Answer: @. Paris", "Final answer: @", "Choice: @"),
    *("The answer is @", "The answer is @.", 'The answer is "@".', "The answer is: @", "The answer is (@)."),
    *("The answer is option @.", "The answer is the letter @.", "The answer's @.", "The answer would be @."),
    *("The answer is @ since it purrs.", "The answer is @ as it purrs.", "The answer is @ (Paris)."),
    *("The answer is most likely @.", "The answer is therefore @.", "The answer to this question is @."),
    *("The correct answer is:\n\n**@. Paris**", "The correct option is @.", "The best choice is (@) Paris."),
    *("I think the answer is @, I am sure.", "The answer is @. A cat purrs.", "The answer is @. I hope this helps."),
    *("@ is correct.", "@ is the correct answer.", "Option @ is the best.", "(@) is right", "@ (Paris) is correct."),
    *("I choose @.", "I would go with @.", "I'd pick option @", "I think @.", "It is @.", "It's @, because it purrs."),
    *("Option @", "Option @ fits.", "Option (@): Paris", "The capital is (@) Paris.", "The capital is @. Paris"),
    *("It purrs. So, @.", "It purrs.\n\n@", "It purrs. @.", "It purrs.\n@. cat", "The capital of France: @) Paris"),
    *("Ans: @", "@ is my answer", "Probably @", "✅ @", "Output: @", "[ANSWER]@[/ANSWER]", "Choose @.", "@. Point B."),
    *("The answer is @ according to the chart.", "The answer is @, a dog.", "It can't be F. It must be @."),
    *("Die Antwort ist @.", "La réponse est @.", "Respuesta: @"),
    # Other letters are rejected or discussed.
    *("The answer is @. Answer F is wrong.", "The answer is @, not F.", "The answer is not F. The answer is @."),
    *("The answer is @ and F is wrong.", "The answer is @, F and G are wrong.", "Not F. It is @."),
    *("Option F is incorrect. Option @ fits.", "Options F and G are wrong, so @.", "Is the answer F? No. Answer: @"),
    "If the answer is F, the sum is odd. The answer is @.",
    "The answer is @ because it has fur and F does not.",
    "The answer is (@) Paris, since (F) London is in England.",
    "Answer: @\n\nF. London is in England.\nG. Rome is in Italy.",
    "The answer is @.\nF. London is in England.",
    "Statement I is correct. The answer is @.",
    "F. cat - incorrect\n@. dog - correct\nG. bird - incorrect",
    *(f"{OPTIONS}\n\n{ending}" for ending in ("Answer: @", "@", "Therefore, the animal is (@) in the picture.")),
    # A reply that corrects itself.
    *(
        "The answer is F. Wait, no, the answer is @.",
        "The answer is F. Actually, it's @.",
        "A dog? No, the answer is @.",
    ),
    *("Answer: F\nLet me check that.\nFinal answer: @", "Some say the answer is F, but the answer is @."),
    # Tags, LaTeX and JSON.
    *("<answer>@</answer>", "<answer> (@) Paris </answer>", "<ANSWER>\n@\n</ANSWER>", "<answer>@"),
    *("<think>The answer is F.</think><answer>@</answer>", "The answer is F, I guess. <answer>@</answer>"),
    *("<answer>The answer is @.</answer>", "<answer>\\boxed{@}</answer>", "F or G?</think>@"),
    *("\\boxed{@}", "$\\boxed{\\text{@}}$", "\\[ \\boxed{\\textbf{(@)}\\ 12} \\]", "\\boxed{@. Paris}"),
    *(
        "The final answer is $\\boxed{@}$.",
        "Answer: @\nThis follows from \\boxed{F = m a}.",
        "Answer: @, as \\boxed{x}",
    ),
    *('{"answer": "@"}', '```json\n{"answer": "@. Paris"}\n```', '{"choice": "@", "confidence": 0.9}', '{"x": "@"}'),
    *('{"reasoning": "The answer is F at first sight.", "answer": "@"}', '{"answer": "Paris", "letter": "@"}'),
    *("{'answer': '@'}", '{"answer": "@", "reasoning": "It pur', '{"answer": ["@"]}', '{"result": {"answer": "@"}}'),
    # Chinese, Japanese and Korean.
    *("@。", "【@】", "@、北京", "答案是@", "答案是 @。", "正确答案为@选项", "我选@", "故选@。", "@选项正确", "选项@"),
    *map(full_width, ("@", "(@)", "答案:@", "@.北京", "答案是@,因为F不对。")),
    *("正解は@です。", "答えは「@」です", "정답은 @입니다."),
]
NO_SINGLE_LETTER = [
    # Nothing, or words that are letters too.
    *("", "...", "I don't know.", "A cat", "A Boeing 747", "The answer is A cat", "Answer: a dog", "a cat or a dog"),
    *(
        "Answer: I cannot tell.",
        "Vitamin C",
        "B cells",
        "C major",
        "X-ray",
        "U.S.",
        "e.g. a cat",
        "N/A",
        "P(A)",
        "25 °C",
    ),
    *("The answer is C#.", "The answer is A+.", "The answer is B12.", "The answer is A-", "The answer is x = 5."),
    *("\\boxed{F = m a}", "\\boxed{A \\cup B}", "\\boxed{B - C}", "\\boxed{42}", "<answer></answer>", "B超"),
    # A letter that is rejected, asked about or still in the reasoning.
    *("Not A.", "The answer is not B.", "Option A is wrong.", "(A) is incorrect.", "I don't think the answer is A."),
    *("Is the answer B?", "Neither (A) nor (B).", "Options A and B are wrong.", "答案不是A", "<think>The answer is B."),
    # A reply that was cut off at an article.
    *("It is a", "So the animal is a", "It purrs. A", "It purrs.\nI"),
    # Several letters.
    *("The answer is A, maybe B.", "The answer is A, but B is also correct.", "Answer: A) cat, C) bird"),
    *("(A) cat (C) bird", "A. cat; C. bird", "Answer:\nA\nC", "The answers are A and C.", "Choose from A, B, C, D"),
    *("AC", "A C", "A, C", "A,C", "a, c", "A; C", "A/C", "A & C", "A and C", "A or B", "(A) or (B)", "(A)(B)", "A\nB"),
    *(
        "A B C D",
        "A, B, C, D",
        "A. B. C. D.",
        "A\nB\nC\nD",
        "Either A or B.",
        "Both A and B are correct.",
        "It is A or B.",
    ),
    *("Answer: A, C", "Answer: AC", "Answer: A C", "Answer: A/C", "Answer: A + C", "Answer: B and D", "Answer: B, D"),
    *("The answer is A or maybe B.", "The answer is B (or C).", "The answer is B. Or C.", "The answer is a or b."),
    *('The answer is "A" or "B".', "The answer is A (cat) or B (dog).", "The answer is A. cat or B. dog"),
    *("The answer is option A or option B.", "Answer: A\nAnswer: B", "The answer is A. The answer is B."),
    *(
        "A is correct. B is correct.",
        "A or B is correct.",
        "Option A fits, and option B fits.",
        "答案是A和C",
        "答案是A、C",
    ),
    *("<answer>A, C</answer>", "<answer>A</answer><answer>B</answer>", "\\boxed{A, C}", "\\boxed{A} \\boxed{B}"),
    *('{"answer": ["A", "C"]}', '{"answer": "A or B"}', '["A", "B"]', '{"answer": "A", "choice": "B"}'),
    # An echo of the question.
    *(OPTIONS, f"Answer:\n{OPTIONS}", f"Answer: {OPTIONS}", f"Options:\n{OPTIONS}", f"<answer>{OPTIONS}</answer>"),
    *(
        "A. cat B. dog C. bird",
        "(A) cat (B) dog",
        "A) cat, B) dog",
        "a) cat\nb) dog",
        "A: cat\n\nB: dog",
        "B. dog\nC. bird",
    ),
    *("- **A.** cat\n- **B.** dog", "A - cat\nB - dog", "A. Vitamin C\nB. Iron", "C. bird\nA. cat", "A. cat\nB."),
    *("A. cat\nIt purrs.\nB. dog\nIt barks.", "A. because it purrs\nB. because it barks", '{"A": "cat", "B": "dog"}'),
    *("Answer with the option's letter (A, B, C or D).", "A、猫 B、狗", "A. 猫\nB. 狗"),
]


def credited_letters(reply):
    return "".join(letter for letter in "ABCDEFGIX" if score("choice", reply, letter))


@pytest.mark.parametrize("form", ONE_LETTER)
def test_choice_reads_one_letter(form):
    for letter in "ABD":
        reply = form.replace("@", letter).replace(full_width("@"), full_width(letter))
        assert credited_letters(reply) == letter, reply
        assert not names_no_choice(reply, ["C"])


@pytest.mark.parametrize("reply", ["b", "(b)", "b) Paris", "the answer is b", "Answer: b.", "answer: b because it is"])
def test_choice_reads_lower_case(reply):
    assert credited_letters(reply) == "B"


@pytest.mark.parametrize("reply", NO_SINGLE_LETTER)
def test_choice_credits_no_letter(reply):
    assert credited_letters(reply) == ""
    assert names_no_choice(reply, ["A", "owl"])


@pytest.mark.parametrize(
    ("reply", "reference", "expected"),
    [
        # A letter and its option's text, as a table with options gives them.
        ("iron.", ["C", "Iron"], 1),
        ("The answer is iron.", ["C", "Iron"], 1),
        ("<answer>Iron</answer>", ["C", "Iron"], 1),
        ("\\boxed{12}", ["C", "12"], 1),
        ("<answer>Iron</answer><answer>Zinc</answer>", ["C", "Iron"], 0),
        ("Iron or zinc", ["C", "Iron"], 0),
        ("B. Iron", ["C", "Iron"], 0),
        ("Vitamin C", ["C", "Iron"], 0),
        ("E. coli", ["B", "E. coli"], 1),
        ("D. E. coli", ["D", "E. coli"], 1),
        ("E", ["B", "E. coli"], 0),
        ("E. faecalis", ["B", "E. coli"], 0),
        ("A and B", ["D", "A and B"], 1),
        ("D. A and B", "D", 1),
        ("C", ["A", "C"], 1),
        # A reference that states its letter as a reply would.
        *(("B", reference, 1) for reference in ("b", "(B)", "Answer: B", "<answer>B</answer>", "B. Iron", "(B) Iron")),
        *(("A", reference, 0) for reference in ("Answer: B", "B. Iron")),
        ("The answer is C.", "C. Iron", 1),
        ("C) iron", "C. Iron", 1),
        ("C. Iron, since it rusts.", "C. Iron", 1),
        ("I", "I", 1),
        ("The answer is I.", "I", 1),
        # A reference that only begins like a letter.
        ("E. coli", "E. coli", 1),
        ("E. faecalis", "E. coli", 0),
        ("The answer is E. faecalis.", "E. coli", 0),
        ("<answer>E. faecalis</answer>", "E. coli", 0),
        ("J. Smith", "J. K. Rowling", 0),
        *(("A", reference, 0) for reference in ("A cat", "A-", "A+", "A, C", "A or B", "A. or B.", "A.I.")),
        ("C", "C#", 0),
        ("B", "B cells", 0),
        ("a,c", "A, C", 1),
        ("Paris.", "paris", 1),
    ],
)
def test_choice_references(reply, reference, expected):
    assert score("choice", reply, reference) == expected


def test_only_a_question_with_a_letter_can_lack_a_choice():
    assert not names_no_choice("Rome", ["Paris"])
    assert not names_no_choice("Paris", ["B", "Paris"])
    assert names_no_choice("<think>Answer: B</think>Rome", ["B", "Paris"])


@pytest.mark.parametrize(
    ("metric", "reply", "reference", "expected"),
    [
        ("cer", "今天下雨我们不去", full_width("今天下雨,我们不去。"), 0),
        ("wer", "今天下雨我们不去", full_width("今天下雨,我们不去。"), 0),
        ("cer", "今天下雨 我们不去", "今天下雨, 我们不去.", 0),
        ("cer", "他说好", full_width("他说:“好!”"), 0),
        ("cer", "はいコーヒーです", "「はい、コーヒー・です。」", 0),
        ("cer", "我用 iPhone", full_width("我用iPhone。"), 0),
        ("cer", "今天下雪", "今天——下雨……", 1 / 4),
        ("wer", "今天 下雪", "今天 下雨。", 1 / 2),
        ("wer", "안녕 하세요", "안녕, 하세요.", 0),
        ("wer", "don't stop", "Don\u2019t stop!", 0),
        ("cer", "l'eau", "«L\u2019eau»", 0),
        ("wer", "wait what yes no", "Wait—what?! (Yes,no...)", 0),
        ("wer", "the dogs bowl", "\u2018The dogs\u2019 bowl\u2019", 0),
        ("wer", "well", "we'll", 1),
        ("wer", "\u22125 1,000 10:30", "-5, 1,000, 10:30.", 0),
        *(("wer", *pair, 1) for pair in [("5", "-5"), ("15", "1.5"), ("5", ".5"), ("50", "50%"), ("$5", "-$5")]),
    ],
)
def test_normalized_error_rates(metric, reply, reference, expected):
    assert score(metric, reply, reference, normalize=True) == pytest.approx(expected)


TEA, PIE = {"name": "tea", "price": 2}, {"name": "pie", "price": 3}


@pytest.mark.parametrize(
    ("reply", "reference", "expected"),
    [
        ({"tags": ["a", "b"]}, {"tags": ["a", "b"]}, 1),
        ({"tags": ["a"]}, {"tags": ["a", "b"]}, 1 / 2),
        ({"tags": ["b", "a"]}, {"tags": ["a", "b"]}, 0),
        ({"tags": ["a", "b", "c", "d"]}, {"tags": ["a", "b"]}, 2 / 4),
        ({"tags": ["a", "a", "a"]}, {"tags": ["a"]}, 1 / 3),
        ({"tags": ["a", None, [], {}]}, {"tags": ["a"]}, 1 / 4),
        ({"shop": "Ace", "tags": ["a", "b"]}, {"shop": "Ace", "tags": []}, 1 / 4),
        ({"items": [TEA, PIE]}, {"items": [TEA]}, 2 / 4),
        ([TEA, PIE, PIE], [TEA, PIE], 4 / 6),
        ([[1, 2, 9], [3]], [[1, 2], [3]], 3 / 4),
        ({"items": [TEA | {"size": "big"}], "notes": ["x", "y"]}, {"items": [TEA]}, 1),
        ({"tags": "a"}, {"tags": ["a"]}, 0),
        ({"tags": {"0": "a"}}, {"tags": ["a"]}, 0),
        ({"a": None, "b": {}}, {"a": None, "b": {}}, 1),
        ({"b": []}, {"a": None, "b": []}, 1 / 2),
        ({"a": 1, "b": "2", "c": 3.0}, {"a": True, "b": 2, "c": 3}, 1 / 3),
        ({}, TEA, 0),
    ],
)
def test_json_fields(reply, reference, expected):
    assert score("json_fields", json.dumps(reply), json.dumps(reference)) == pytest.approx(expected)


REPEATED = [
    " ",
    "\n",
    "(",
    "[",
    ".",
    ",",
    "*",
    '"',
    "_",
    "a",
    "1,",
    "A ",
    "A. ",
    "(A) ",
    "A, B ",
    "A. x\n",
    "好。",
    ", ",
]
REPEATED += ["answer ", "Answer: A ", "so it is ", "<answer>", "\\boxed{", "```", "'a ", "**a ", '{"a":', "not A or "]


@pytest.mark.slow
@pytest.mark.parametrize("piece", REPEATED)
def test_a_reply_that_loops_takes_linear_time(piece):
    def seconds(length):
        start = time.process_time()
        for prefix in ("x", "Answer: A", "\\boxed{"):
            reply = prefix + piece * (length // len(piece)) + "x"
            evaluate([reply], [["A", "owl"]], METRICS.keys() - {"json_fields"}, normalize=True)
            evaluate([reply], ["[1]"], "json_fields")
        return time.process_time() - start

    assert seconds(32_000) < 24 * seconds(4_000) + 0.05  # Quadratic time would make it 64 times.
