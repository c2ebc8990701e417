"""Pi3, MoGe-2 and LingBot-Depth, reduced to the parts that compute features.

Each module is built straight from a checkpoint's tensors, so no layer ever holds an initial value,
and whatever is constant is worked out once. "Upstream" means the authors' own code, whose outputs
the tests compare with ours.

Images are RGB in [0, 1], 224 pixels a side. An `image` axis counts frames times views.
"""
