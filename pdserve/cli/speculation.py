"""Checks that the flags of speculative decoding fit together, and says which of them cannot be followed."""

import argparse
from collections.abc import Collection, Sequence

from pdserve.cli import flags
from pdserve.cli.usage import UsageError
from pdserve.config import WorkerConfig, flag_name

DRAFT_MODEL_FIELDS = (
    "speculative_draft_model_path",
    "speculative_draft_model_revision",
    "speculative_draft_model_quantization",
)
LENGTH_FIELDS = ("speculative_num_steps", "speculative_num_draft_tokens")
DEPENDENT_FIELDS = (*DRAFT_MODEL_FIELDS, *LENGTH_FIELDS, "disable_adaptive_speculation")  # on there being an algorithm
FIELDS = ("speculative_algorithm", *DEPENDENT_FIELDS)

# SGLang's flags that ask for more than we do. `sglang/tables.py` accepts them, and the log says what happens instead.
TREE_FLAGS = ("--speculative-eagle-topk", "--speculative-ngram-min-bfs-breadth", "--speculative-ngram-max-bfs-breadth")
ACCEPTANCE_FLAGS = (
    *("--speculative-accept-threshold-single", "--speculative-accept-threshold-acc"),
    *("--speculative-use-rejection-sampling", "--speculative-use-block-verification"),
)


def check(arguments: argparse.Namespace, given: Collection[str], unused: Sequence[str] = ()) -> list[str]:
    """Raises UsageError for flags that contradict each other. Returns `unused`, with reasons and any further flags.

    `given` are the flags of the command line. Those that have no effect get their defaults in `arguments`.
    """
    if arguments.speculative_algorithm in ("auto", "none"):
        return [*unused, *_drop_dependent_flags(arguments, given)]
    _check_draft_model(arguments)
    if arguments.speculative_num_draft_tokens == 1:
        raise UsageError(
            "--speculative-num-draft-tokens counts the token before the drafts, so 1 leaves room for none. "
            "Give 2 or more, or --speculative-algorithm none."
        )

    from pdserve.scheduler.speculation.settings import MAX_DRAFTS, SpeculationSettings

    settings = SpeculationSettings.from_config(WorkerConfig("decode", **flags.values(arguments, FIELDS)))
    assert settings is not None
    chain = f"a chain of up to {settings.max_drafts} tokens is drafted"
    reasons = dict.fromkeys(TREE_FLAGS, f"{chain}, and no tree")
    reasons |= dict.fromkeys(ACCEPTANCE_FLAGS, "a draft is accepted only if it is the token that would have come")
    notes = [f"{flag} ({reasons[flag]})" if flag in reasons else flag for flag in unused]
    for name, highest in zip(LENGTH_FIELDS, (MAX_DRAFTS, MAX_DRAFTS + 1), strict=True):
        if (vars(arguments)[name] or 0) > highest:
            notes.append(f"{flag_name(name)} above {highest} ({chain})")
            vars(arguments)[name] = highest
    return notes


def _drop_dependent_flags(arguments: argparse.Namespace, given: Collection[str]) -> list[str]:
    """An explicit `none` turns off a script's other flags. Without it, the algorithm has been forgotten."""
    names = [name for name in DEPENDENT_FIELDS if vars(arguments)[name]]
    dropped = list(map(flag_name, names))
    if dropped and ("--speculative-algorithm" not in given or arguments.speculative_algorithm == "auto"):
        raise UsageError(f"{dropped[0]} needs a --speculative-algorithm: NGRAM, STANDALONE, EAGLE3 or NEXTN")
    for name in names:
        vars(arguments)[name] = flags.FIELDS[name].default
    return dropped


def _check_draft_model(arguments: argparse.Namespace) -> None:
    algorithm = arguments.speculative_algorithm
    named = [flag_name(name) for name in DRAFT_MODEL_FIELDS if vars(arguments)[name]]
    if algorithm == "NGRAM" and named:
        raise UsageError(
            f"NGRAM drafts from earlier text, and takes no {named[0]}. "
            "For a draft model or head, give --speculative-algorithm STANDALONE or EAGLE3."
        )
    if arguments.speculative_draft_model_path is not None:
        return
    if algorithm in ("STANDALONE", "EAGLE3"):
        drafter = "a smaller model with the same tokenizer" if algorithm == "STANDALONE" else "a head for this model"
        raise UsageError(f"--speculative-algorithm {algorithm} needs {drafter}, in --speculative-draft-model-path")
    if arguments.speculative_draft_model_revision is not None:
        raise UsageError(
            "--speculative-draft-model-revision needs a --speculative-draft-model-path. "
            "Without one, NEXTN reads the model's own checkpoint, at its --revision."
        )
