"""Feature-only Pi3, MoGe-2 and LingBot-Depth.

Each module is built straight from a checkpoint's tensors, so no layer ever holds an initial value, and whatever is
constant is worked out once. Images are RGB in [0, 1], 224 pixels a side; an `image` axis counts frames times views.
"""
