"""RoboTwin's HDF5 files and zarr stores."""
