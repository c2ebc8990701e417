"""Reads RoboTwin's HDF5 files and zarr stores.

`hdf5` and `zarr_store` each have a `find`. `layouts` knows where the three kinds of HDF5 file keep
their data, `tracks` reads their images, and `conventions` holds what both formats share.
"""
