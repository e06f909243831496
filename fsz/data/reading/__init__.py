"""A user's own data, in whatever form, as one list of samples."""
