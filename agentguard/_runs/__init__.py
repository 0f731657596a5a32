"""What is remembered: the journal of a resumable run."""
