"""What comes in and what goes out, as msgspec structs."""
