"""Local response normalization, from the raw operators up to the module."""
