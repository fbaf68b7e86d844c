"""Search spaces: the domains that users write, and the nested dicts and lists that hold them."""
