"""What a call asks for, checked: the catalogue of losses, options, layouts and records."""
