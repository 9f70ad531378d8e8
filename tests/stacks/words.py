"""A tokenizer and texts that need no download."""

from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = 32


def tokenizer():
    """Its words are the numbers."""
    made = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    return made


def texts(count=32):
    rows = (range(first, first + 5 + first % 4) for first in range(count))
    return [{"text": " ".join(str(2 + each**2 % (WORDS - 2)) for each in row)} for row in rows]
