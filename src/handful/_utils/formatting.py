"""Conversions to and from text: fractions, spreadsheet cells and data URLs."""

import base64
import re

from handful.errors import HandfulError

_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)('*\s*[-=+@]|'*[\t\r])")


def parse_number(text: str) -> float:
    """Parse a decimal number, or a fraction such as 8/255."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise HandfulError(f"'{text}' is not a number like 0.03 or 8/255.") from error


def format_epsilon(epsilon: float) -> str:
    """Format a small multiple of 1/255 as a fraction, and any other value as a decimal number."""
    levels = epsilon * 255
    return (
        f"{round(levels)}/255" if 0 < levels < 50 and abs(levels - round(levels)) < 1e-6 else f"{epsilon:g}"
    )


def escape_formula(cell: str) -> str:
    """Prefix a quote to text that a spreadsheet would evaluate."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def format_data_url(content: bytes, media_type: str = "image/jpeg") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
