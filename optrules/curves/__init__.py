"""`curve_fit`: a front end on the loop of `minimize`."""
