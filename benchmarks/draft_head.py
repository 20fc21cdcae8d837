"""Prompts for a small draft head, from two corpora of NLTK's data. See docs/train-draft.md.

    python benchmarks/draft_head.py CORPORA prompts.jsonl

CORPORA is the folder that holds `qc` (the questions that Xin Li and Dan Roth collected, mostly
from TREC) and `abc` (news of the Australian Broadcasting Corporation).
"""

import argparse
import json
import random
import re
from pathlib import Path

QUESTIONS, STORIES_FOR_EACH_TASK = 1200, 100
TASKS = (
    "Write a short news article with this headline: {headline}",
    "Explain this to a child: {lead}",
    "Rewrite this sentence in a formal tone, and say what you changed: {lead}",
)


def questions(corpora: Path) -> list[str]:
    """Each line has a label, and then a question with spaces around its punctuation."""
    lines = (corpora / "qc" / "train.txt").read_text("latin-1").splitlines()
    texts = (re.sub(r"`` | ''", '"', line.partition(" ")[2]) for line in lines)
    return sorted({re.sub(r" (?=[?.,:;!']|n't)", "", text) for text in texts})


def stories(corpora: Path) -> list[tuple[str, str]]:
    """Headlines, each with the sentence below it."""
    found = {}
    for name in ("science.txt", "rural.txt"):
        for story in re.split(r"\n\s*\n", (corpora / "abc" / name).read_text("latin-1")):
            headline, *body = (line.strip() for line in story.strip().split("\n"))
            if body and len(headline) < 100 and 60 < len(body[0]) < 200:
                found[headline] = body[0]
    return sorted(found.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpora", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    generator = random.Random(0)
    prompts = generator.sample(questions(arguments.corpora), QUESTIONS)
    chosen = generator.sample(stories(arguments.corpora), STORIES_FOR_EACH_TASK * len(TASKS))
    for index, (headline, lead) in enumerate(chosen):
        prompts.append(TASKS[index % len(TASKS)].format(headline=headline, lead=lead))
    generator.shuffle(prompts)
    arguments.output.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))


if __name__ == "__main__":
    main()
