"""The sealed network in which every test that could send a packet runs.

    home (the test process, guards, clients)  --veth--  world (origins, decoys, DNS)

Neither namespace has a default route or any other link. The world holds every address that a test names,
the public, private and metadata ones included.
"""
