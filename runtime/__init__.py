"""All that running an artifact needs. Imports neither torch nor the compiler."""
