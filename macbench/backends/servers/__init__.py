"""Server profiles, and starting and recognising servers by them."""
