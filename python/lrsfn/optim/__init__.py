"""The optimizers: one step loop, and the directions and step lengths that it is made of."""
