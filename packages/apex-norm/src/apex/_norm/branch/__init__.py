"""A branch that joins the residual stream through dropout and a gate, and the norm after it."""
