"""What exists only in training: the Scene Predictor, the heads that predict features, and the five losses."""
