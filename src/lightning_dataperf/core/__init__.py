"""What several packages need. Imports nothing from them."""
