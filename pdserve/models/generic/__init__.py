"""Runs a decoder that has no family of ours through transformers' own layers, on our paged attention.

The model sees each token of a step as a sequence of its own: its input has the shape (token, 1). So nothing but
attention can mix tokens, and attention is ours.

1. `skeleton.py` makes transformers' model without weights.
2. `loading.py` reads them, by the names that `tensors.py` finds. Wherever `recognize.py` shows that a module computes
   what one of our kernels does, a stand-in from `modules.py` takes its place.
3. `probe.py` learns what each layer asks of attention, and refuses any other kind of state.
4. `fused_attention.py` and `fused_layer.py` replace the attention modules and the layers that prove to be plain.
5. `comparison.py` compares the result with transformers' plain forward pass.

`build.py` does these in turn, and gives the `TransformersModel` of `model.py`.
"""
