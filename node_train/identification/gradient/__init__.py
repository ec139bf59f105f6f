"""Fitting a series by gradient descent on batches of windows, with `nt.fit`."""
