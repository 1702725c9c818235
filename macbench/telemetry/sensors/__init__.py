"""Programs that print samples of power and heat, and their readers. `registry` lists them."""
