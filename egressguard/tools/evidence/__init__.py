"""The signed archive for an auditor: the log, the policies, the public key and a report."""
