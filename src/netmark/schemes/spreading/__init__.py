"""The parts of `spread`: a tilt along the features of a model, and twins in its backbone."""
