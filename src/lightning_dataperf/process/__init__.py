"""This process and its children: its share of the host, child set-up, the pool, and reversible patches."""
