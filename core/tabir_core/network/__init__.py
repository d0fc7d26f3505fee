"""The parties' identities, and the encoding of their messages."""
