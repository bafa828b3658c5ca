"""From a user's corpus to rows of tokens on disk, in bounded memory."""
