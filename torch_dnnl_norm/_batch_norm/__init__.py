"""BatchNorm, from the raw operators up to the modules."""
