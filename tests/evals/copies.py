"""Made-up questions in the layouts of MMLU, GSM8K and GPQA."""

import csv
import json

MMLU = {
    "anatomy": [
        ["How many hearts has a human?", "None", "1", "2", "NA", "B"],
        ['The "femur" is in the', "leg, upper", "arm; lower", "skull", "hand", "A"],
        ["Which is a bone?\nPick one.", "liver", "naïve cell", "007", "tibia", "D"],
    ],
    "world_religions": [["Which is a religion?", "1/2", "TRUE", "Islam", "1.50", "C"]],
}
GSM8K = {
    "train": [
        {"question": f"What is {n} + {n}?", "answer": f"Twice {n}.\n#### {2 * n}"} for n in range(6)
    ],
    "test": [
        {"question": "Ann has $1,000, and finds $200. Now?", "answer": "Add them.\n#### 1,200"},
        {"question": "What is 2 - 5?", "answer": "Subtract.\n#### -3"},
    ],
}
GPQA_HEADER = ["Pre-Revision Question", "Question", "Correct Answer"] + [
    f"Incorrect Answer {number}" for number in (1, 2, 3)
]
GPQA = [["old", f"Puzzle {n}?", f" right {n}\n", "wrong a", "wrong b", "None"] for n in range(8)]


def write_csv(path, rows, encoding="utf-8", **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_copies(folder):
    for subject, rows in MMLU.items():
        write_csv(folder / "mmlu" / "test" / f"{subject}_test.csv", rows)
        examples = [[f"{subject[0]}{n}?", "w", "x", "y", "z", "ABCDA"[n]] for n in range(5)]
        write_csv(folder / "mmlu" / "dev" / f"{subject}_dev.csv", examples)
    for split, records in GSM8K.items():
        write_jsonl(folder / "gsm8k" / f"{split}.jsonl", records)
    write_csv(folder / "gpqa" / "gpqa_diamond.csv", [GPQA_HEADER, *GPQA])
    return folder
