"""Readers that say what a request would do. One for each protocol, all with the interface in `reader`."""

from egressguard.core.policy.operations import GitRule, GraphqlRule, McpRule, ModelApiRule, OperationRule
from egressguard.core.policy.packages import PackageRule
from egressguard.core.wire.messages import RequestHead
from egressguard.decrypt.operations.git import GitReader
from egressguard.decrypt.operations.mcp import McpReader
from egressguard.decrypt.operations.model_api import ModelApiReader
from egressguard.decrypt.operations.packages import PackageReader
from egressguard.decrypt.operations.reader import Head, Reader

_READERS: dict[type[OperationRule], type[Reader]] = {
    GitRule: GitReader,
    McpRule: McpReader,
    ModelApiRule: ModelApiReader,
}


def reader_for(rule: OperationRule, head: RequestHead, most: int) -> Reader:
    seen = Head(head.method, head.target.decode(errors="replace"), head.headers)
    if isinstance(rule, PackageRule):
        return PackageReader(seen, most, rule)
    if isinstance(rule, GraphqlRule):
        # Its library is slow to load.
        from egressguard.decrypt.operations.graphql import GraphqlReader

        reader: type[Reader] = GraphqlReader
    else:
        reader = _READERS[type(rule)]
    return reader(seen, most)
