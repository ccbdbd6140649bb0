"""What derived code calls while it runs."""
