"""Well-known ports."""

# What listens here speaks neither TLS nor HTTP first, so an entry without `protocol: tcp` would not help.
RAW_SERVICES = {22: "SSH", 3306: "MySQL", 5432: "PostgreSQL", 6379: "Redis", 9418: "git", 27017: "MongoDB"}
