"""What model families are written with: functions that make one rank's sublayers from a config and a checkpoint.

`dense.py` builds attention, MLPs and the decoder around them, and `moe.py`, `mla.py` and `ssm.py` the other sublayers.
They read through `weights.py`, which shards each weight, and quantizes it with `quantize_on_load.py` if asked to.
A `prefix` is a module's name in the checkpoint, without the leading "model.".
"""
