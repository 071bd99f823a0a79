"""What a user can ask for: the options, and the table of schemes."""
