"""Checks at start-up that a draft model means the same tokens by its ids as the target does."""

from pathlib import Path

from pdserve.api.input.tokenizer_loading import load_hf_tokenizer
from pdserve.errors import StartupError
from pdserve.models.loading.folder import tokenizer_digest, vocabulary_file


def check_draft_vocabulary(tokenizer_folder: Path, draft_folder: Path) -> None:
    """Refuses a draft model whose tokenizer gives other ids. One without a tokenizer is taken on trust.

    Either may have further tokens. Added tokens may differ too, since the models of a series rename spare ones.
    """
    target_file = vocabulary_file(tokenizer_folder)
    draft_file = vocabulary_file(draft_folder)
    if (
        target_file is None
        or draft_file is None
        or tokenizer_digest(tokenizer_folder) == tokenizer_digest(draft_folder)
    ):
        return
    target_tokens = _ordinary_tokens(target_file)
    for token_id, token in sorted(_ordinary_tokens(draft_file).items()):
        if target_tokens.get(token_id, token) != token:
            raise StartupError(
                f"the draft model's tokenizer gives other ids: {token_id} is {token!r} in it, and "
                f"{target_tokens[token_id]!r} in the target's. Choose a --speculative-draft-model-path with the "
                "target's tokenizer, or use NGRAM."
            )


def _ordinary_tokens(vocabulary_path: Path) -> dict[int, str]:
    tokenizer = load_hf_tokenizer(vocabulary_path)
    added = set(tokenizer.added_tokens_decoder)
    return {token_id: token for token, token_id in tokenizer.get_vocab().items() if token_id not in added}
