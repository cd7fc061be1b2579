"""GPUs: a record for each vendor, its driver, and arrays in a GPU's memory."""
