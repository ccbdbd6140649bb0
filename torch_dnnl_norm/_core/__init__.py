"""What every operator shares. Nothing here imports the rest of the package."""
