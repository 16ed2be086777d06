"""The assembled guard: reloading, upkeep and the admin address."""
