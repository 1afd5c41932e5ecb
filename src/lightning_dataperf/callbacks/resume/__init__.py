"""What `ExactResume` does within the fit loop."""
