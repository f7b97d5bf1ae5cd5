"""Arrays and where they live: errors, dtypes, other libraries' arrays, and the GPU."""
