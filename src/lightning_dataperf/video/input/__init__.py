"""Reading the user's list of videos, and indexing the videos."""
