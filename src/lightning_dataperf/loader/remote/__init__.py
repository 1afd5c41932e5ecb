"""Workers on the other nodes of a Ray cluster. Nothing here is imported without a `ray_address`."""
