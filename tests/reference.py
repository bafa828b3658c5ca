"""Answers by plain transformers and brute force, with none of the package's code."""

from itertools import product

import torch


def token_ids(tokenizer, text):
    return [
        tokenizer.bos_token_id,
        *tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True),
    ]


@torch.no_grad()
def next_token_logprobs(model, ids):
    return model(torch.tensor([ids])).logits[0].double().log_softmax(-1)


def logprob(model, tokenizer, text):
    ids = token_ids(tokenizer, text)
    return next_token_logprobs(model, ids)[range(len(ids) - 1), ids[1:]].sum().item()


def strings(alphabet, shortest, longest):
    return [
        "".join(letters)
        for length in range(shortest, longest + 1)
        for letters in product(alphabet, repeat=length)
    ]


def posterior(model, tokenizer, texts):
    """Each distinct text's (logprob, probability among them), best first."""
    texts = list(dict.fromkeys(texts))
    logprobs = torch.tensor([logprob(model, tokenizer, text) for text in texts], dtype=torch.float64)
    shares = logprobs.softmax(0)
    return {texts[i]: (logprobs[i].item(), shares[i].item()) for i in logprobs.argsort(descending=True)}


def chi_square_excess(counts, shares):
    """How many standard deviations the counts' chi-square lies above what chance gives."""
    total = sum(counts.values())
    common = [text for text, share in shares.items() if share * total >= 5]
    cells = [(counts[text], shares[text] * total) for text in common]
    cells.append(
        (total - sum(seen for seen, _ in cells), max(1, total - sum(expected for _, expected in cells)))
    )
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    return (statistic - len(common)) / (2 * len(common)) ** 0.5
