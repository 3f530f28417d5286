"""Parameters that autograd or an optimizer has lost track of."""
