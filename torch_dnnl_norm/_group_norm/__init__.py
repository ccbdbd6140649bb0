"""GroupNorm and InstanceNorm: typed calls, reference, function and modules."""
