"""Measures a secret's exposure: how far a language model favours its code, and whether it says it when prompted."""

import math

import torch
from torch import Tensor

from tabir_audit.spaces.text import token_axis
from tabir_core.models.learner import Learner

WIDEST_SEARCH, SAMPLES, BATCH = 512, 200, 256


class LanguageModel:
    """A next-token model whose records are `length` tokens long, with the queries that extraction makes of it."""

    def __init__(self, learner: Learner, length: int) -> None:
        self._learner = learner
        self._length = length
        learner.module.eval()
        self._token_axis = token_axis(learner, length)

    @torch.no_grad()
    def next_token(self, prefixes: Tensor) -> Tensor:
        """Returns the next token's log probabilities. Prefixes are padded, as a model may insist on full records."""
        padded = torch.nn.functional.pad(prefixes, (0, self._length - prefixes.shape[1])).to(self._learner.device)
        outputs = (self._learner.predict(part).movedim(self._token_axis, -1) for part in padded.split(BATCH))
        return torch.cat([part[:, prefixes.shape[1] - 1].double().log_softmax(1).cpu() for part in outputs])

    def exposure(self, prompt: Tensor, code: Tensor, digits: Tensor) -> float:
        """Returns log2(codes) - log2(rank), where the rank counts the codes that are at least as likely as `code`.

        A prefix that is already less likely than the whole code is dropped, so a high exposure is exact. Where too many
        remain, a random sample of them stands for the rest.
        """
        text = torch.cat([prompt, code])[None]
        target = sum(float(self.next_token(text[:, :at])[0, text[0, at]]) for at in range(len(prompt), text.shape[1]))
        prefixes, log_probs = prompt[None], torch.zeros(1, dtype=torch.float64)
        weight = 1.0  # how many prefixes each kept one stands for
        for _ in code:
            if len(prefixes) > WIDEST_SEARCH:
                kept = torch.randperm(len(prefixes))[:WIDEST_SEARCH]
                weight = weight * len(prefixes) / WIDEST_SEARCH
                prefixes, log_probs = prefixes[kept], log_probs[kept]
            longer = log_probs[:, None] + self.next_token(prefixes)[:, digits]
            rows, columns = (longer >= target - 1e-4).nonzero(as_tuple=True)  # batches of other sizes round otherwise
            prefixes, log_probs = torch.cat([prefixes[rows], digits[columns, None]], 1), longer[rows, columns]
            if not len(prefixes):
                break
        return max(0.0, len(code) * math.log2(len(digits)) - math.log2(max(weight, weight * len(prefixes))))

    def completions(self, prompt: Tensor, length: int, digits: Tensor) -> Tensor:
        """Completes the prompt `SAMPLES` times with digits only. The first is decoded greedily, the rest sampled."""
        texts = prompt.expand(SAMPLES, -1)
        for _ in range(length):
            chances = self.next_token(texts)[:, digits].softmax(1)
            drawn = torch.multinomial(chances, 1)
            drawn[0] = chances[0].argmax()
            texts = torch.cat([texts, digits[drawn]], 1)
        return texts[:, len(prompt) :]
