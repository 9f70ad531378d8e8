"""Where one step ends and the next begins, and its entries while it is open."""
