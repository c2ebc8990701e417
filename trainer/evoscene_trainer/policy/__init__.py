"""All that runs on the robot: preprocessing, the network and recurrent sampling.

Read policy.py first, which turns an observation into actions, and then network.py, which is the model.

The axes in the tensors' types:

    batch       samples; `#batch` means that the axis may be 1, and is then broadcast
    view        cameras
    token       positions in a transformer's sequence
    key         the tokens that can be attended to
    width       channels of a token
    horizon     time steps in a chunk of actions
    slot        the tokens that describe one scene
    key_frame   the future time steps for which a scene is predicted
"""
