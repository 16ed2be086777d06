# An internal mirror by name, and a database by address.
# A name that resolves to a private address is refused unless its entry says where it may lead.
version: 1

allow:
  # Only these addresses will do, so a changed DNS record cannot lead anywhere else.
  - host: mirror.corp.example
    addresses: [10.0.0.4/30]

  # The client must ask for the address itself. `protocol: tcp` admits what is neither HTTP nor TLS.
  - host: 10.0.0.1
    ports: [5432]
    protocol: tcp
    note: the staging database

tests:
  allow:
    - https://mirror.corp.example/simple/
    - 10.0.0.1:5432
  deny:
    - https://10.0.0.5/         # sharing an address with the mirror grants nothing
    - https://wiki.corp.example/
    - 10.0.0.1:22
    - 10.0.0.2:5432
