"""Loads draft heads, whose forward passes are in `pdserve/layers/heads.py`. Start at `load_draft_head` in `loader.py`.

- `eagle3.py` and `mtp.py` build the two kinds of head. `target.py` lends them the target's embedding and LM head.
- `files.py` finds the folder of any drafter, a smaller model's too, without torch.
- `configs.py` reads their configs and checks that they fit the target, without torch.
- `pickled.py` reads `pytorch_model.bin`, which is all that the first EAGLE-3 heads have.
"""
