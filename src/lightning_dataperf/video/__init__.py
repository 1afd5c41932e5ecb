"""DALIVideoDataModule. PyAV and DALI are imported only once it is used."""
