"""The sparsity family: masks, and the search for channel orders that lose less to them."""
