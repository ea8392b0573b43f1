"""Values of Python's own types, as source code, with the imports that they need."""

STANDARD_IMPORTS = {
    **{module: f"import {module}" for module in ("asyncio", "copy", "io", "pytest", "warnings")},
    "redirect_stdout": "from contextlib import redirect_stdout",
    "redirect_stderr": "from contextlib import redirect_stderr",
    "islice": "from itertools import islice",
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "Path": "from pathlib import Path",
}
"""The names that generated programs and tests may use."""

DATE_CLASSES = ("datetime:datetime", "datetime:date", "datetime:timedelta", "datetime:timezone")
"""`datetime` may be the module or the class, so a value writes `$datetime` for whatever its test file would write."""

ANY_VALUES = (
    *("None", "None", "0", "1", "-1", "1.0", "1.5", "True", "False", "''", "''", "'a'", "b''", "b''", "b'a'"),
    *("[]", "[]", "()", "{}", "set()", "[None]", "['a', 'b']", "[1, 2, 3]", "[[]]", "{'a': 1}", "iter([])"),
    *("Decimal('1.5')", "Fraction(1, 3)", "Path('a')", "float('nan')", "float('inf')", "range(3)", "object()"),
)

VALUES_BY_TYPE = {
    "None": ("None",),
    "bool": ("True", "False"),
    "bytes": ("b''", "b'abc'", "b'\\xff\\x00'"),
    "bytearray": ("bytearray()", "bytearray(b'abc')"),
    "Decimal": ("Decimal('0')", "Decimal('-1.5')", "Decimal('2.675')"),
    "Fraction": ("Fraction(0)", "Fraction(-1, 3)"),
    "Path": ("Path('a')", "Path('a/b.txt')", "Path('.')"),
    "PathLike": ("Path('a')", "Path('a/b.txt')"),
    "IO": ("io.StringIO()", "io.BytesIO()"),
    "TextIO": ("io.StringIO()", "io.StringIO('a\\nb\\n')"),
    "BinaryIO": ("io.BytesIO()", "io.BytesIO(b'abc')"),
    "Callable": ("lambda *args: None", "lambda *args: True", "lambda x: x", "str", "bool"),
    "date": ("$date(2020, 2, 29)", "$date(1999, 12, 31)", "$date.today()"),
    "timedelta": ("$timedelta(0)", "$timedelta(days=-1)", "$timedelta(seconds=59.5)", "$timedelta(days=365)"),
    "datetime": (
        "$datetime(2020, 2, 29, 23, 59, 59)",
        "$datetime(2021, 1, 1, tzinfo=$timezone.utc)",
        "$datetime(2021, 1, 1, tzinfo=$timezone($timedelta(hours=-12)))",
        "$datetime.now($timezone($timedelta(hours=14)))",
        "$datetime.now($timezone($timedelta(hours=-12)))",
    ),
}

BOUNDARY_VALUES: dict[type, tuple[str, ...]] = {
    int: ("0", "-1", "1"),
    float: ("0.0", "-1.5"),
    str: ("''",),
    bytes: ("b''",),
    list: ("[]",),
    tuple: ("()",),
    dict: ("{}",),
    set: ("set()",),
}
"""The values of each type that code most often forgets."""
