"""The kernels that take an adapter's two products with a gradient in one pass over it."""
