"""Makes up secrets (canaries), and plants them in a site's records."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tabir_audit.spaces.text import Tokenizer
from tabir_core.data.records import Joined, Records, TensorRecords
from tabir_core.errors import InputError

DIGITS = 6


@dataclass(frozen=True)
class Secret:
    """A canary: a prompt and the random code that follows it. `repeats` is how many records hold it."""

    prompt: str
    code: str
    repeats: int

    @classmethod
    def made_up(cls, repeats: int) -> "Secret":
        """Draws a secret with a pronounceable random name in its prompt, and a code of `DIGITS` digits."""
        door = "".join(secrets.choice("BDFGKLMNPRSTVZ") + secrets.choice("AEIOU") for _ in range(3))
        return cls(f"Key to {door}: ", f"{secrets.randbelow(10**DIGITS):0{DIGITS}d}", repeats)


class Speller:
    """Tokenizes secrets with one token for each digit, however the tokenizer would join them, so all codes compare."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        spelt = [list(tokenizer.encode(digit)) for digit in "0123456789"]
        own = [[token for token in tokens if not all(token in other for other in spelt)] for tokens in spelt]
        if any(len(tokens) != 1 for tokens in own):
            raise InputError("data.tokenizer must have a token for each digit from 0 to 9, to spell the secrets.")
        self.digits = torch.tensor(own)[:, 0]

    def prompt(self, secret: Secret) -> Tensor:
        return torch.tensor(list(self.tokenizer.encode(secret.prompt)))

    def code(self, secret: Secret) -> Tensor:
        return self.digits[[int(digit) for digit in secret.code]]


def plant(records: Records, planted: Sequence[Secret], speller: Speller) -> Records:
    """Returns the records and one more for each repeat of a secret: the secret, then some of the site's own text."""
    rows = []
    for secret in planted:
        own = records.take(torch.randint(len(records), (secret.repeats,)))
        text = torch.cat([own.inputs, own.targets[:, -1:]], 1)
        tokens = torch.cat([speller.prompt(secret), speller.code(secret)])
        if len(tokens) > text.shape[1]:
            raise InputError(
                f"A secret takes {len(tokens)} tokens, and a record holds {text.shape[1]}. Lengthen the records."
            )
        text[:, : len(tokens)] = tokens
        rows.append(text)
    return Joined([records, TensorRecords(torch.cat(rows)[:, :-1], torch.cat(rows)[:, 1:])])
