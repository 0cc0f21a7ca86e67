"""A model that does not trace whole: the largest modules that do are programs, inside the model's own Python."""
