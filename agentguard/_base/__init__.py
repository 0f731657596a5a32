"""What every other package stands on: errors, checks of options, and settings."""
