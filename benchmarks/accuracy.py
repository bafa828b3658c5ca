"""Cloze accuracy beside ModernBERT-base, a masked model of about the same size, in one run.

    python benchmarks/accuracy.py one_word.jsonl two_words.jsonl

ModernBERT gets one mask a word, and commits its surest mask first.
"""

import argparse
import json
import re
import time
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import bothways
from bothways.settings import DEFAULT_EFFORT, DEFAULT_MODEL

PEER = "answerdotai/ModernBERT-base"
WORD_GAP = re.compile(r"___\{(\d+)\}")


class MaskedPeer:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(PEER)
        self.model = AutoModelForMaskedLM.from_pretrained(PEER, dtype=torch.float32).eval()

    @torch.no_grad()
    def fill(self, text: str) -> str:
        masked = WORD_GAP.sub(lambda gap: " ".join([self.tokenizer.mask_token] * int(gap[1])), text)
        ids = self.tokenizer(masked, return_tensors="pt").input_ids
        places = (ids[0] == self.tokenizer.mask_token_id).nonzero()[:, 0].tolist()
        unfilled = list(places)
        while unfilled:
            best = self.model(ids).logits[0, unfilled].softmax(-1).max(-1)
            surest = int(best.values.argmax())
            ids[0, unfilled.pop(surest)] = best.indices[surest]
        return self.tokenizer.decode(ids[0, places], clean_up_tokenization_spaces=False).strip()


def share(hits: list[bool]) -> str:
    mean = sum(hits) / len(hits)
    return f"{mean:6.1%} ± {100 * (mean * (1 - mean) / len(hits)) ** 0.5:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--effort", type=int, default=DEFAULT_EFFORT)
    arguments = parser.parse_args()

    lm, peer = bothways.load(arguments.model), MaskedPeer()
    for path in arguments.files:
        items = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        texts, answers = [item["text"] for item in items], [item["answer"] for item in items]
        started = time.perf_counter()
        ranked = [[fill.gaps[0] for fill in r.fills] for r in lm.fill_many(texts, effort=arguments.effort)]
        seconds = (time.perf_counter() - started) / len(items)
        lefts = (text[: WORD_GAP.search(text).end()] for text in texts)
        guesses = {
            "bothways": [fills[0] for fills in ranked],
            "left only": [r.fills[0].gaps[0] for r in lm.fill_many(lefts, n=1, effort=arguments.effort)],
            "ModernBERT": [peer.fill(text) for text in texts],
        }
        hits = {name: list(map(str.__eq__, guessed, answers)) for name, guessed in guesses.items()}
        hits["bothways, top 5"] = list(map(list.__contains__, ranked, answers))

        print(f"{path.name}: {len(items)} items, {seconds:.2f} s each")
        for name, correct in hits.items():
            print(f"  {name:16} {share(correct)}")
        lead = torch.tensor(hits["bothways"]).double() - torch.tensor(hits["ModernBERT"]).double()
        error = lead.std() / len(lead) ** 0.5
        print(f"  lead over ModernBERT, paired: {100 * lead.mean():+.1f} ± {100 * error:.1f}", flush=True)


if __name__ == "__main__":
    main()
