"""WeightedLangDataModule and safe_mux. lhotse is imported only once one of them is called."""
