"""What both caches are built on: entries, their files and mappings, locks, limits and counts."""
