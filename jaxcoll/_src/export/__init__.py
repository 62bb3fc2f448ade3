"""Programs with symbolic shapes."""
