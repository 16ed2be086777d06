"""`--store`: budgets that outlive a guard, and that several guards share.

For each budget, the store keeps one ledger from each guard: what it has spent and when, and the lease that
it holds. A guard always sends its whole ledger, so sending it twice does no harm, and a store that has lost
everything is filled again by the guards themselves.
"""
