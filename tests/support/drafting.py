"""Drafters to test with, and a record of what an engine's drafter proposes."""

import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from pdserve.sampling.params import keyed_uniform


class Proposal(NamedTuple):
    """The drafts that a sequence got after these tokens."""

    token_ids: list[int]
    drafts: list[int]
    seed: int
    choice: int
    temperature: float
    num_caught_up: int  # the tokens of the drafter's first pass


def save_similar(folder, target, noise=0.02):
    """The target with noise on its weights, as a draft model that is often right and often wrong."""
    shutil.copytree(target, folder, dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.ndim > 1:
            tensor += noise * tensor.std() * torch.randn(tensor.shape, generator=generator)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def drafted_by(folder, algorithm="STANDALONE", num_drafts=3):
    """The settings of a worker that always draws so many drafts."""
    return {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": None if folder is None else str(folder),
        "speculative_num_steps": num_drafts,
        "disable_adaptive_speculation": True,
    }


def record_proposals(engine):
    """A list that gains each `Proposal` of the engine's drafter from now on."""
    proposals = []
    scheduler = engine.core.scheduler
    complete_drafting = scheduler.complete_drafting

    def record(output, drafts):
        for entry, own_drafts in zip(output.drafting, drafts, strict=True):
            sequence = entry.sequence
            if entry.num_drafts:
                keys = (sequence.seed, sequence.choice, sequence.request.params.temperature)
                proposals.append(Proposal(list(sequence.token_ids), own_drafts, *keys, entry.stop - entry.start))
        complete_drafting(output, drafts)

    scheduler.complete_drafting = record
    return proposals


def draft_only_when(engine, condition):
    """Lets only the sequences that meet a condition have drafts, so that the drafter falls behind with the others."""
    proposer = engine.core.scheduler.proposer
    max_drafts = proposer.max_drafts
    proposer.max_drafts = lambda sequence: max_drafts(sequence) if condition(sequence) else 0


def assert_drawn_from(logits, proposal):
    """Each draft follows from its row of logits and the target's random number for its position, up to rounding."""
    if not proposal.temperature:
        assert proposal.drafts == logits.argmax(-1).tolist()
        return
    rows = (logits.double() / proposal.temperature).softmax(-1)
    for position, (row, draft) in enumerate(zip(rows, proposal.drafts, strict=True), len(proposal.token_ids)):
        uniform = keyed_uniform(proposal.seed, proposal.choice, position)
        assert row[:draft].sum() - 1e-4 <= uniform <= row[: draft + 1].sum() + 1e-4, (position, proposal)


def acceptance(engine):
    counts = engine.core.scheduler.counts
    return counts["spec_accepted_tokens"] / counts["spec_draft_tokens"]
