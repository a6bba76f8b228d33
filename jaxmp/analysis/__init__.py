"""Tools that show what a mesh does to a model: `check`, `explain`, and the compiling and search behind `plan`."""
