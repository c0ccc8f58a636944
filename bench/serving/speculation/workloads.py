"""The prompts and sampling settings on which speculative decoding is measured."""

from typing import NamedTuple

REPORT = """\
The harbour at Keld was built in three stages. The first wall, of rough granite, sheltered a dozen fishing boats \
from the north wind. Forty years later the town added a second wall and a crane, so that ships could load slate \
from the quarry above. The last stage was the lighthouse, which was paid for by a tax on every barrel of herring. \
When the quarry closed, the crane was sold for scrap, but the lighthouse still works, and the harbour is now full \
of small yachts."""

LETTER = """\
Dear customer, thank you for your order of two oak shelves and a desk lamp. The shelves will leave our warehouse on \
Monday, and should reach you within four working days. The lamp is out of stock at the moment, so we will send it \
separately and at no extra cost. If you would rather have your money back, reply to this message before Monday and we \
will cancel that part of the order."""

CODE = '''\
def summarize(orders):
    """Return the number of orders and the total price for each country."""
    totals = {}
    for order in orders:
        country = order["address"]["country"]
        count, price = totals.get(country, (0, 0.0))
        totals[country] = (count + 1, price + order["quantity"] * order["unit_price"])
    return sorted(totals.items(), key=lambda item: item[1][1], reverse=True)'''

EDITS = (
    f"Repeat this text exactly, word for word.\n\n{REPORT}",
    f"Change Monday to Friday in this letter, and keep everything else as it is. Give the whole letter.\n\n{LETTER}",
    f"Rename the variable `totals` to `by_country` in this code. Give the whole function.\n\n```python\n{CODE}\n```",
)

QUESTIONS = (
    "Why is the sky blue in the day and red at sunset?",
    "I have a job interview next week. How should I prepare?",
    "Write a short story about a lighthouse keeper who finds a map.",
    "What is the difference between a process and a thread?",
)

# At this temperature a small model's words are close to random, so that no proposer can guess them.
RANDOM_TEMPERATURE = 2.0


class Workload(NamedTuple):
    name: str
    prompts: tuple[str, ...]
    max_tokens: int
    temperature: float = 0.0
    concurrency: int = 1
    ignore_eos: bool = False


EDITING = Workload("Editing or quoting", EDITS, 128)
GREEDY_CHAT = Workload("Chat, greedy", QUESTIONS, 96)
SAMPLED_CHAT = Workload("Chat, temperature 0.7", QUESTIONS, 96, 0.7)
UNPREDICTABLE = Workload("Unpredictable, batch 1", QUESTIONS[:2], 128, RANDOM_TEMPERATURE, ignore_eos=True)
UNPREDICTABLE_BATCH = Workload("Unpredictable, batch 16", QUESTIONS * 4, 64, RANDOM_TEMPERATURE, 16, ignore_eos=True)
