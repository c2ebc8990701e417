"""What exists only in training: the Scene Predictor, the two anchors' heads and the five losses."""
