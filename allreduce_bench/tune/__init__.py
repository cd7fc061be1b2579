"""Finding faster settings for a library, and proving them."""
