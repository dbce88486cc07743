"""Hessian products as a linear program, recorded from one autograd product and then rewritten.

A product is linear in its direction. Recording one therefore separates the operations that carry
the direction (nodes) from those that do not (constants, computed once). Each node then runs on a
whole chunk of directions. Rules apply only where the program has the form that they need, so no
model can be mistaken for another.
"""
