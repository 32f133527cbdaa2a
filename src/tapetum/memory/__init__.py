"""What may hold a device's memory, and when."""
