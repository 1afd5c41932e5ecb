"""The check: whether a batch depends on its indices and its seed alone, found by loading it in throwaway processes."""
