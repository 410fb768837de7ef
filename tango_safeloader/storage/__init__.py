"""File identity, the table of open files, and reading HDF5 arrays. No torch or Tango here."""
